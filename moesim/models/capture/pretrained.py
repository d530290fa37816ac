"""Loading a Hugging Face MoE model, and turning prompts into its tokens."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, Mxfp4Config
from transformers.utils import cached_file, logging

from moesim.errors import InputError
from moesim.models.capture.routers import find_routers
from moesim.models.device import pick_device, prefers_float32
from moesim.models.prompts import Prompt, with_fixed_date


@dataclass(frozen=True)
class Pretrained:
    model: Any
    tokenizer: Any
    config: dict[str, Any]  # its config.json
    revision: str  # the commit, for a model from the Hub

    @property
    def context(self) -> int | None:
        """The most tokens that a request may have."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    def encode(self, prompt: Prompt, new_tokens: int, chat: bool = True, system: str | None = None) -> list[int]:
        """The prompt's tokens, if they and the new ones fit. `system` serves a prompt without its own."""
        return prompt.checked(self.tokens(prompt.with_system(system), chat), new_tokens, self.context)

    def tokens(self, prompt: Prompt, chat: bool = True) -> list[int]:
        """In the chat template, if the model has one."""
        if not (chat and self.tokenizer.chat_template):
            return self.tokenizer.encode(prompt.text)
        template = with_fixed_date(self.tokenizer.get_chat_template())
        try:
            return self.tokenizer.apply_chat_template(
                prompt.messages, add_generation_prompt=True, return_dict=False, chat_template=template
            )
        except TemplateError as error:
            raise InputError(f"{prompt.place}: the chat template says: {error}. Check the roles.") from error


def load_pretrained(
    name: str, device: str = "auto", dtype: str = "auto", revision: str | None = None, trust_remote_code: bool = False
) -> Pretrained:
    """`name` is a folder or an id on the Hub. The device `spread` uses every GPU and the host."""
    where = None if device == "spread" else pick_device(device)
    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    with _loading(name):
        config = AutoConfig.from_pretrained(name, **source)
        thinker = getattr(config, "thinker_config", None)  # the part of Qwen-Omni that writes; the rest speaks
        builder = _builder(config := thinker or config)
        with torch.device("meta"):  # refuse a dense model before its weights are downloaded
            empty = builder.from_config(config, trust_remote_code=trust_remote_code)
        find_routers(empty)
        config_file = Path(cached_file(name, "config.json", revision=revision))
        described = json.loads(config_file.read_text(encoding="utf-8"))
        tokenizer = AutoTokenizer.from_pretrained(name, **source)
        if dtype == "auto" and where and not described.get("quantization_config"):
            dtype = "float32" if prefers_float32(where, empty.num_parameters()) else dtype
        options: dict[str, Any] = {"dtype": dtype, "device_map": None if where else "auto"}
        if thinker:
            options["config"] = thinker
        if (described.get("quantization_config") or {}).get("quant_method") == "mxfp4":
            options["quantization_config"] = Mxfp4Config(dequantize=True)  # its fused kernel never calls the router
        model, report = builder.from_pretrained(name, output_loading_info=True, **options, **source)
        if report["missing_keys"]:
            raise InputError(
                f"its files lack {min(report['missing_keys'])}, so the routing would be random. Download it again."
            )
        model = model.to(where) if where else model
    if model.generation_config.eos_token_id is None:
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    snapshot = config_file.parent  # the Hub's cache names this folder for the commit
    return Pretrained(model.eval(), tokenizer, described, snapshot.name if snapshot.parent.name == "snapshots" else "")


def _builder(config: Any) -> Any:
    """The auto class that makes a model of `config` which generates text, a token at a time."""
    if config.is_encoder_decoder:
        raise InputError(
            "its encoder and its decoder route different tokens, and a trace takes each token through every layer. "
            "Only decoder-only models can be captured."
        )
    if hasattr(config, "canvas_length"):
        raise InputError("it writes by diffusion, many tokens at once, and a trace takes them one after another.")
    for builder in (AutoModelForCausalLM, AutoModelForImageTextToText):
        if type(config) in builder._model_mapping or builder.__name__ in (getattr(config, "auto_map", None) or {}):
            return builder
    raise InputError(
        f"transformers has no class that generates text alone from a model of type '{config.model_type}'. "
        "From Python, call it inside `with moesim.models.capture.record(model)`."
    )


def brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Transformers reports a model that it cannot load in many ways, and at length."""
    logging.disable_progress_bar()
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} needs to run code of its own. If you trust it, pass --trust-remote-code."
            ) from error
        raise InputError(
            f"{name} cannot be loaded: {brief(error)}. Give a Hugging Face id, a folder with config.json, weights and "
            "a tokenizer, or a checkpoint from `moesim train`."
        ) from error
