"""SigLIP, CLIP and GPT-2 made small, with seeded random weights, so that tests need no download."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from captionlib.features.hub import quiet_libraries

_TEXT = "a small large red green blue yellow circle square triangle above below left right of the and is on"
_END = "</s>"


def _tokenizer() -> Tokenizer:
    """Byte pairs, learned from too little text to make every word one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f" {_TEXT}"], trainer)
    return tokenizer


def _write(folder: Path, class_name: str, tokenizer: Tokenizer, **settings: Any) -> Path:
    model_class = getattr(transformers, class_name)
    with torch.random.fork_rng(devices=[]), quiet_libraries():
        torch.default_generator.manual_seed(0)
        model_class(model_class.config_class(**settings)).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(f'{{"pad_token": "{_END}"}}')
    return folder


def tiny_contrastive(folder: Path, kind: str = "siglip") -> Path:
    """Write a tiny "siglip" or "clip" to `folder`."""
    tokenizer = _tokenizer()
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {_END}", special_tokens=[(_END, 0)])
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"vocab_size": 300, "max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
    return _write(
        folder,
        {"siglip": "SiglipModel", "clip": "CLIPModel"}[kind],
        tokenizer,
        text_config=tower | text,
        vision_config=tower | {"image_size": 64, "patch_size": 16},
        projection_dim=24,
    )


def tiny_gpt2(folder: Path) -> Path:
    """Write a tiny GPT-2 to `folder`."""
    shared = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    return _write(folder, "GPT2LMHeadModel", _tokenizer(), n_embd=32, n_layer=2, n_head=2, **shared)
