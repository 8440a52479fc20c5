"""How long a warm packed call takes to reach a model's first layer, against a plain forward pass.

A GPU idles for that long. The model is deep and narrow, with LoRA on every linear layer, so both are the host's time.
"""

import statistics
import time

import peft
import torch
import transformers

from fastpref import hf
from fastpref._tools.environment import describe

ROUNDS = 50


def main() -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 32}
    core = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    model = peft.get_peft_model(core, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")).train()
    ids, mask = torch.randint(256, (4, 24)), (torch.arange(24) < torch.tensor([[24], [20], [22], [18]])).long()
    ids[2:, :12] = ids[:2, :12]
    labels, reached = ids.masked_fill((mask == 0) | (torch.arange(24) < 12), -100), [0.0]
    core.model.layers[0].register_forward_pre_hook(lambda *unused: reached.append(time.perf_counter()))

    plain, planning = [], []
    for _ in range(ROUNDS + 2):
        start = time.perf_counter()
        output = model(input_ids=ids, attention_mask=mask, use_cache=False)
        plain.append(time.perf_counter() - start)
        del output
        start = time.perf_counter()
        hf.model_logprobs(model, ids, labels, mask, pack=True)
        planning.append(reached[-1] - start)
    whole, ours = (1e3 * statistics.median(times[2:]) for times in (plain, planning))
    print(describe(torch.device("cpu")))
    print(f"A plain forward pass: {whole:.1f} ms. To the first layer, packed: {ours:.2f} ms, or {ours / whole:.1%}.")
    print("The target is 10%.")


if __name__ == "__main__":
    main()
