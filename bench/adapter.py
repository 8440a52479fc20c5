"""What `hf.model_logprobs` adds to the bare call, on a Llama with no layers, where the head is nearly all the work.

python bench/adapter.py
"""

from functools import partial
from statistics import median

import torch
import transformers

import fastpref
from fastpref._tools.bench.measure import interleaved
from fastpref._tools.bench.work import HEADS
from fastpref._tools.environment import describe


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    head, length, dtype = ("1B", 1024, torch.bfloat16) if device.type == "cuda" else ("small", 128, torch.float32)
    hidden_size, vocab_size = HEADS[head]
    config = transformers.LlamaConfig(hidden_size=hidden_size, vocab_size=vocab_size, num_hidden_layers=0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        ids = torch.randint(vocab_size, (8, length))
    shifted = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)

    def logprobs(adapter: bool) -> torch.Tensor:
        if adapter:
            return fastpref.hf.model_logprobs(model, ids, ids)
        hidden = model.model(ids, use_cache=False).last_hidden_state
        return fastpref.token_logprobs(hidden, model.lm_head.weight, shifted)[:, :-1]

    def step(adapter: bool) -> object:
        return torch.autograd.grad(logprobs(adapter).sum(), list(model.parameters()))

    torch.testing.assert_close(step(True), step(False))
    print(f"{describe(device)['device']}: H={hidden_size}, V={vocab_size}, {ids.numel()} tokens, {dtype}")
    for name, call in {"score": torch.no_grad()(logprobs), "forward and backward": step}.items():
        samples = interleaved({adapter: partial(call, adapter) for adapter in (False, True)}, device, 31)
        bare, wrapped = median(samples[False]), median(samples[True])
        print(f"{name}: bare {bare * 1e3:.2f} ms, adapter {wrapped * 1e3:.2f} ms, {wrapped / bare - 1:+.1%}")


if __name__ == "__main__":
    main()
