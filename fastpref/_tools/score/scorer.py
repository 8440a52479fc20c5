"""A language model or a reward model, opened by name, as a function from pairs to two numbers each."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from fastpref import hf
from fastpref.hf._data.pairs import tokenize_pair
from fastpref.hf._data.scored import FORMAT_VERSION, Record
from fastpref.hf._identity import active_adapter, identity_of
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._reward.checkpoints import find, read_tensors
from fastpref.hf._reward.stored_adapters import ADAPTER_CONFIG, holds_reward_model

Pair = tuple[np.ndarray, np.ndarray, np.ndarray]  # the ids of the prompt, the chosen and the rejected completion
_RENAME = "Name it with --prompt-column, or pass --prompt-column '' if it is no prompt."
_BESIDE_PROMPT = ("chosen", "rejected", "prompt_ids", "tools", "chat_template_kwargs", "image")
_DEQUANTIZED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}  # neither trains, so TRL loads them like this


class Source(NamedTuple):
    """What the command line says about a model."""

    name: str
    tokenizer: str | None
    config: str | None
    dtype: torch.dtype | None
    trust_remote_code: bool
    fallback_tokenizer: str | None = None


class Scorer:
    def __init__(self, source: Source) -> None:
        self.source, self.gives_rewards = source, holds_reward_model(source.name)
        self.names = list(_with_bases(source.name))
        places = [source.tokenizer] if source.tokenizer else [*self.names, source.config, source.fallback_tokenizer]
        self.tokenizer_name = _tokenizer_among(places)
        self.tokenizer = _tokenizer(self.tokenizer_name, source.trust_remote_code)
        self.model: Any = (
            hf.RewardModel.from_pretrained(source.name, config=source.config, dtype=source.dtype)
            if self.gives_rewards
            else _language_model(self.names, source, len(self.tokenizer))
        ).eval()
        handle = ModelHandle.of(self.model)
        self.context, self.vocab_size, self.dtype = handle.context, handle.embeddings.num_embeddings, handle.core.dtype
        self._takes_images = hasattr(handle.core.config, "vision_config") and any(
            find(self.tokenizer_name, f"{kind}_config.json") for kind in ("processor", "preprocessor")
        )

    def record(self) -> Record:
        """All but a row's tokens."""
        identity = identity_of(self.model, active_adapter(self.model))
        dtype = str(self.dtype).removeprefix("torch.")
        return Record(FORMAT_VERSION, self.source.name, self.tokenizer_name, dtype, *identity)

    def tokenize(self, row: Mapping[str, Any], *, find_prompt: bool) -> Pair:
        """As `DPOTrainer` does, or for rewards as `RewardTrainer`, which looks for no prompt in text."""
        if not find_prompt:
            row = {name: value for name, value in row.items() if name.startswith(_BESIDE_PROMPT)}
        if self._takes_images:
            row = {**row, **{name: _in_parts(row[name]) for name in ("prompt", "chosen", "rejected") if name in row}}
        ids = tokenize_pair(self.tokenizer, row, _RENAME)
        if self.gives_rewards and "prompt" not in row and isinstance(row.get("chosen"), str):
            ids = tokenize_pair(self.tokenizer, {**row, "prompt": ""})
        if row.get("prompt", "") == row.get("chosen") == row.get("rejected") == "":
            raise ValueError("has no text in prompt, chosen or rejected.")
        if outside := [token for part in ids.values() for token in part if not 0 <= token < self.vocab_size]:
            raise ValueError(f"has the token {outside[0]}, outside the model's {self.vocab_size}. Check the tokenizer.")
        if not ids["prompt_ids"] and not (ids["chosen_ids"] and ids["rejected_ids"]):
            raise ValueError("has a sequence with no tokens.")
        prompt, chosen, rejected = (np.array(part, np.int32) for part in ids.values())
        return prompt, chosen, rejected

    @torch.no_grad()
    def __call__(self, pairs: list[Pair]) -> Tensor:
        """`[pairs, 2]`, on the host."""
        batch = _packed(pairs)
        values: Tensor = self.model(batch) if self.gives_rewards else hf.group_logprobs(self.model, batch).sum(1)
        return values.view(-1, 2).cpu()

    @torch.no_grad()
    def against(self, reference: "Scorer", pairs: list[Pair]) -> Tensor:
        """`[pairs, 6]`: both sides' log-probs, the reference's, and the KL's sum over both sides with its tokens."""
        found = hf.model_divergence(self.model, reference.model, batch := _packed(pairs))
        own, theirs, kl = (x.sum(1).view(-1, 2).cpu() for x in (found.logprobs, found.ref_logprobs, found.divergence))
        return torch.cat([own, theirs, kl.sum(1, True), batch.lengths.view(-1, 2).sum(1, True)], 1)


def _packed(pairs: list[Pair]) -> hf.PackedBatch:
    prompts, completions = [], list[list[np.ndarray]]()
    for prompt, *sides in pairs:
        # Nothing predicts a sequence's first token. Without a prompt it counts as given, as it does in TRL.
        prompts += [prompt] if len(prompt) else [side[:1] for side in sides]
        completions += [sides] if len(prompt) else [[side[1:]] for side in sides]
    return hf.pack_groups(prompts, completions)


def _in_parts(chat: Any) -> Any:
    """A processor's chat template takes a message's content as a list of parts, and may skip plain text."""
    if not (isinstance(chat, list) and all(isinstance(turn, Mapping) for turn in chat)):
        return chat
    return [
        {**turn, "content": [{"type": "text", "text": text}]} if isinstance(text := turn.get("content"), str) else turn
        for turn in chat
    ]


def _with_bases(name: str) -> Iterator[str]:
    """`name`, and if it is an adapter, the model under it."""
    yield name
    if path := find(name, ADAPTER_CONFIG):
        yield json.loads(Path(path).read_bytes()).get("base_model_name_or_path") or ""


def _tokenizer_among(names: Sequence[str | None]) -> str:
    """Given only a model's configuration, Transformers may make up a tokenizer with no vocabulary."""
    for name in filter(None, names):
        if any(find(name, file) for file in ("tokenizer_config.json", "tokenizer.json", "vocab.json")):
            return name
    if not Path(str(names[0])).exists():
        raise ValueError(
            f"{names[0]} is no folder, and the Hub gave no tokenizer for it. Check it, or add --tokenizer."
        )
    raise ValueError(f"{names[0]} holds no tokenizer. Name one with --tokenizer.")


def _tokenizer(name: str, trust_remote_code: bool) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if tokenizer.chat_template is None and (path := find(name, "chat_template.json")):  # a processor's
        tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]
    return tokenizer


def _language_model(names: list[str], source: Source, tokens: int) -> Any:
    if len(names) == 1:
        return _whole_model(source.name, source)
    import peft

    if not names[1]:
        raise ValueError(f"The adapter in {source.name} does not name the model under it in base_model_name_or_path.")
    tensors, config = read_tensors(source.name, adapter=True)[0], peft.PeftConfig.from_pretrained(source.name)
    base = _whole_model(
        names[1], source, config.revision, text_only=not any("language_model" in key for key in tensors)
    )
    table = next(name for name, module in base.named_modules() if module is base.get_input_embeddings())
    saved = [
        len(x) for key, x in tensors.items() if re.sub(r"\.(base_layer|token_adapter)", "", key) == f"{table}.weight"
    ]
    size = base.get_input_embeddings().weight.shape[0]
    if (wanted := saved[0] if saved else max(tokens, size)) != size:  # tokens were added for training
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # so that a second run has the same model
            base.resize_token_embeddings(wanted)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*missing adapter keys")
        try:
            return peft.PeftModel.from_pretrained(base, source.name, config=config)
        except (UserWarning, RuntimeError, KeyError) as error:
            raise ValueError(f"{source.name} is not a whole adapter of {names[1]}: {str(error)[:300]}") from error


def _whole_model(name: str, source: Source, revision: str | None = None, *, text_only: bool = False) -> Any:
    """As the class that saved it, like TRL. An adapter that names no `language_model` was made on the text part."""
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": source.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if kind is None or not kind.can_generate() or (text_only and has_text_class):
        takes_images = not has_text_class and hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    if method := _DEQUANTIZED.get((config.to_dict().get("quantization_config") or {}).get("quant_method", "")):
        options["quantization_config"] = getattr(transformers, method)(dequantize=True)
    model, report = kind.from_pretrained(name, dtype=source.dtype or "auto", output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} is not a whole language model: {', '.join(missing[:5])} would be random.")
    return model
