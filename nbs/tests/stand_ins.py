"""Published models made small, with seeded random weights, so that tests need no download."""

import io
import json
from contextlib import redirect_stderr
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
    with torch.random.fork_rng(devices=[]), quiet_libraries(), redirect_stderr(io.StringIO()):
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


def tiny_smolvlm(folder: Path, width: int = 36) -> Path:
    """Write a tiny SmolVLM to `folder`: 64 pixels a side, and four image tokens."""
    tokenizer = _tokenizer()
    names = ["<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    tokenizer.add_special_tokens(names)
    size, image, end = tokenizer.get_vocab_size(), *map(tokenizer.token_to_id, names[-2:])
    shared = {"intermediate_size": 48, "num_hidden_layers": 3, "initializer_range": 0.3}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 100_000}
    _write(
        folder,
        "Idefics3ForConditionalGeneration",
        tokenizer,
        text_config=shared | heads | {"model_type": "llama", "hidden_size": width, "vocab_size": size},
        vision_config=shared
        | {"hidden_size": 16, "num_attention_heads": 2, "image_size": 64, "patch_size": 8},
        scale_factor=4,
        image_token_id=image,
        eos_token_id=end,
        pad_token_id=0,
        initializer_range=0.3,
    )
    (folder / "tokenizer_config.json").unlink()
    chat = "<|im_start|>User:<image>{{ messages[0].content[1].text }}<end_of_utterance>\nAssistant:"
    pictures = transformers.Idefics3ImageProcessor(max_image_size={"longest_edge": 64})
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=_END)
    pictures.save_pretrained(folder)
    transformers.Idefics3Processor(pictures, words, image_seq_len=4, chat_template=chat).save_pretrained(
        folder
    )
    return folder


def tiny_default(folder: Path) -> None:
    """Make a tiny SmolVLM the default model, for as long as `folder` is the working folder."""
    tiny = str(tiny_smolvlm(folder / "tiny-smolvlm"))
    parts = {"encoder": {"name": tiny}, "decoder": {"name": "smolvlm", "model": tiny}}
    description = {"format": 1, "published": True, **parts, "search": {"beam": 1, "max_words": 8}}
    (folder / "smolvlm").mkdir()
    (folder / "smolvlm" / "model.json").write_text(json.dumps(description))


def tiny_foreign(folder: Path, kind: str) -> Path:
    """Write a tiny "llava", "blip" or "vision-encoder-decoder" to `folder`, with its processor."""
    tokenizer = _tokenizer()
    tokenizer.add_special_tokens(["<image>"])
    size, special = tokenizer.get_vocab_size(), {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower["initializer_range"] = 0.3
    vision, text = tower | {"image_size": 32, "patch_size": 16}, tower | special | {"vocab_size": size}
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=_END)
    pictures = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    parts: list[Any] = [pictures, words]
    if kind == "llava":
        towers = {"vision_config": vision, "text_config": text, "image_token_index": size - 1}
        _write(folder, "LlavaForConditionalGeneration", tokenizer, **towers)
        chat = "User: <image>{{ messages[0].content[1].text }} Assistant:"
        parts = [transformers.LlavaProcessor(*parts, patch_size=16, chat_template=chat)]
    elif kind == "blip":
        towers = {"vision_config": vision, "text_config": text | {"sep_token_id": 0}}
        _write(folder, "BlipForConditionalGeneration", tokenizer, **towers, initializer_range=0.3)
        parts = [transformers.BlipProcessor(*parts)]
    else:
        gpt2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "add_cross_attention": True}
        gpt2 |= {"vocab_size": size, "initializer_range": 0.3, "is_decoder": True, **special}
        towers = {"encoder": vision | {"model_type": "vit"}, "decoder": gpt2}
        _write(folder, "VisionEncoderDecoderModel", tokenizer, **towers, decoder_start_token_id=1, **special)
    for part in parts:
        part.save_pretrained(folder)
    return folder
