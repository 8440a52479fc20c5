"""Rows as `fastpref score` writes them."""

import json
import tempfile
from pathlib import Path

from fastpref import hf
from fastpref._tools.cli import main
from fastpref._tools.tiny import byte_tokenizer


def scored_by(model, rows, template=None, dtype="float32"):
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, data, out = byte_tokenizer(), Path(folder, "rows.json"), Path(folder, "out.jsonl")
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.save_pretrained(folder), data.write_text(json.dumps(rows))
        assert main(list(map(str, ["score", model, data, "--out", out, "--tokenizer", folder, "--dtype", dtype]))) == 0
        return hf.load_rows(out)
