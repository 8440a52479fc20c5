"""`load_rows` and `tokenize_pairs`."""

import csv
import gzip
import json

import datasets
import pytest
import tokenizers
import transformers
import trl

from fastpref import hf
from fastpref._tools.tiny import byte_tokenizer
from tests.support.models import tiny

TRICKY = ["007", "NA", "true", "2024-01-02", "1e3", "", " null ", 'a "b",\r\nc\n', "ü\u2028猫", "x" * 200_000]
TEXT_ROWS = [{"id": text, "chosen": text, "rejected": "2024-01-03"} for text in TRICKY]


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


TOOL = {"type": "function", "function": {"name": "add"}}
LAYOUTS = {
    "text": [
        {"prompt": "It is", "chosen": " blue", "rejected": " red<eos>"},
        {"prompt": "a", "chosen": "b", "rejected": "c"},  # a token spans the prompt's end
        {"prompt": "", "chosen": "", "rejected": "007"},
    ],
    "text, implicit": [
        {"chosen": "It is blue", "rejected": "It is red"},
        {"chosen": "It is black", "rejected": "It is blue"},
        {"chosen": "It is", "rejected": "It is not"},
        {"chosen": "same", "rejected": "same"},
        {"chosen": "yes", "rejected": "no"},
    ],
    "chat": [{"prompt": [user("a"), reply("b"), user("c")], "chosen": [reply("d")], "rejected": [reply("")]}],
    "chat, implicit": [
        {"chosen": [user("a"), reply("b")], "rejected": [user("a"), reply("c"), user("d"), reply("e")]},
        {"chosen": [user("a"), reply("b")], "rejected": [user("a"), reply("b")]},
    ],
    "chat with options": [
        {"prompt": [user("a")], "chosen": [reply("b")], "rejected": [reply("c")]}
        | {"tools": json.dumps(tools), "chat_template_kwargs": {"think": bool(tools)}}
        for tools in ([TOOL], None)
    ],
}


def merging_tokenizer():
    """It adds BOS, merges "ab", and may open a prompt with a tag that an answered one lacks."""
    names = ["<pad>", "<eos>", "<bos>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [("a", "b")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    template = (
        "{{ bos_token }}{% if tools is not none %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{{ '<think>' if think }}{% endif %}"
    )
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.mark.slow
@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, merging_tokenizer])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_ids_are_those_of_trl_s_trainers(tmp_path, layout, make_tokenizer):
    tokenizer, data = make_tokenizer(), datasets.Dataset.from_list(LAYOUTS[layout])
    common = {"train_dataset": data, "processing_class": tokenizer}
    settings = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": []}
    pairs = hf.tokenize_pairs(tokenizer, data)
    classifier = transformers.LlamaForSequenceClassification(tiny(num_labels=1).config)
    wholes = trl.RewardTrainer(classifier, trl.RewardConfig(**settings), **common).train_dataset
    for side in ("chosen_ids", "rejected_ids"):
        assert [pair["prompt_ids"] + pair[side] for pair in pairs] == list(wholes[side])
    dpo = trl.DPOTrainer(tiny(), tiny(), args=trl.DPOConfig(**settings), **common)
    theirs = dpo.train_dataset.select_columns(list(pairs[0])).to_list()
    if make_tokenizer is merging_tokenizer and pairs != theirs and not hasattr(trl.data_utils, "common_prefix_length"):
        pytest.skip("before TRL 1.14.2, DPOTrainer loses tokens where a prompt is no prefix of the whole sequence")
    assert pairs == theirs


def test_layouts_beyond_the_trainers():
    tokenizer, (chat, _) = byte_tokenizer(), LAYOUTS["chat, implicit"]
    rows = [chat | {"prompt": "a"}, chat | {"prompt": None, "tools": None, "chat_template_kwargs": None}]
    assert hf.tokenize_pairs(tokenizer, rows) == (pairs := hf.tokenize_pairs(tokenizer, [chat] * 2))
    assert hf.tokenize_pairs(tokenizer, pairs) == pairs
    without_tools, with_none = hf.tokenize_pairs(merging_tokenizer(), [chat, chat | {"tools": []}])
    assert without_tools == with_none
    (apart,) = hf.tokenize_pairs(tokenizer, [{"chosen": "yes ", "rejected": "no"}])
    assert [tokenizer.decode(ids) for ids in apart.values()] == ["", "yes <eos>", "no<eos>"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": "a"}, "has no column 'rejected'"),
        ({"chosen": 7, "rejected": "b"}, "has 7 in 'chosen'"),
        ({"chosen": [], "rejected": []}, r"has \[\] in 'chosen'"),
        ({"chosen": [{"from": "gpt"}], "rejected": [reply("b")]}, "with roles"),
        ({"chosen": [reply(None)], "rejected": [reply("b")]}, "without content in 'chosen'"),
        ({"chosen": "a", "rejected": [reply("b")]}, "text on one side"),
        ({"prompt": "a", "chosen": [reply("b")], "rejected": [reply("c")]}, "prompt of the same kind"),
        ({"chosen": "a", "rejected": "b", "images": ["a.png"]}, "has images"),
        ({"chosen": "\ud800", "rejected": "b"}, "cannot be tokenized"),
        ({"chosen_ids": "[1]", "rejected_ids": [2]}, "not a list of token ids"),
        ({"prompt": None, "chosen": "a", "rejected": "b"}, "has None in 'prompt'"),
        ({" Prompt": "c", "chosen": "a", "rejected": "b"}, "' Prompt', which would be ignored"),
        ({"instruction": "Sum:", "chosen": "It is 2", "rejected": "It is 3"}, "its prompt in 'instruction'"),
        ({"Frage": "Wie geht es dir heute", "chosen": "gut", "rejected": "nein"}, "its prompt in 'Frage'"),
        ({"turns": [user("a")], "chosen": [reply("b")], "rejected": [reply("c")]}, "its prompt in 'turns'"),
        ({"chosen": "a", "rejected": "b", "margin": "1,5"}, "'1,5' in 'margin'"),
        ("chosen", "not a dictionary"),
    ],
)
def test_every_bad_row_is_named(row, cause):
    good = LAYOUTS["text"][0]
    with pytest.raises(ValueError, match=rf"^Row 1 .*{cause}.* Row 3 .*{cause}"):
        hf.tokenize_pairs(byte_tokenizer(), [good, row, good, row])


def test_other_columns_that_are_no_prompt():
    rows = [
        {"question": "1+1", "note": "one of the first rows", "chosen": "1+1 is 2", "rejected": "1+1 is 3"},
        {"question_id": "q7", "subset": "easy sums", "input": "", "chosen": "2", "rejected": "3"},
        LAYOUTS["chat, implicit"][0] | {"messages": [user("a")], "instruction": "A"},
    ]
    bare = [{side: row[side] for side in ("chosen", "rejected")} for row in rows]
    assert hf.tokenize_pairs(byte_tokenizer(), rows) == hf.tokenize_pairs(byte_tokenizer(), bare)


def test_margins_are_kept():
    ratings = [{"margin": "1.5"}, {"score_chosen": 8, "score_rejected": 5.5, "margin": None}, {"margin": 0}, {}]
    pairs = hf.tokenize_pairs(byte_tokenizer(), [LAYOUTS["text"][0] | own for own in ratings])
    assert [pair.get("margin") for pair in pairs] == [1.5, 2.5, 0, None]
    assert hf.tokenize_pairs(byte_tokenizer(), pairs) == pairs


def write_csv(path, rows, encoding="utf-8", **options):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding=encoding, newline="") as file:
        csv.writer(file, **options).writerows([rows[0], *(row.values() for row in rows)])
    return path


def test_text_stays_text_in_csv_files(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for source, options in (
        (write_csv(tmp_path / "excel [1].CSV", TEXT_ROWS, "utf-8-sig"), {}),
        (write_csv(tmp_path / "a.tsv.gz", TEXT_ROWS, delimiter="\t"), {}),
        (write_csv(tmp_path / "b.csv", TEXT_ROWS, "utf-16", delimiter=";"), {"encoding": "utf-16", "delimiter": ";"}),
        (write_csv(folder / "test.csv", TEXT_ROWS).parent, {"split": "test"}),
    ):
        assert hf.load_rows(source, **options) == TEXT_ROWS


@pytest.mark.parametrize(
    "text",
    [
        'prompt;chosen;rejected\r\na, b;007;"c;d"\r\n',
        "prompt\tchosen\trejected\na, b\t007\tc;d\n",
        "\ufeffsep=|\n Prompt | CHOSEN |Rejected\na, b|007|c;d\n",
        'Pairs; chosen and rejected,,,\nBy:,"Ann\nLee",,\n,,,\n,prompt,chosen,rejected,,\n,"a, b",007,c;d,,\n,,,\n',
        'prompt,chosen,rejected\n"a, b",007,c;d,\nprompt,chosen,rejected\n',
    ],
)
def test_a_spreadsheet_s_csv_gives_the_clean_rows(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert hf.load_rows(tmp_path / "a.csv") == [{"prompt": "a, b", "chosen": "007", "rejected": "c;d"}]


def test_values_that_look_like_a_header_are_kept(tmp_path):
    rows = [{"first": "x", "second": "y"}, {"first": "chosen", "second": "rejected"}]
    assert hf.load_rows(write_csv(tmp_path / "a.csv", rows)) == rows


def test_a_line_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("fastpref.hf._data.rows.LONGEST_ROW", 50)
    for name in ("a.csv", "a.jsonl"):
        (tmp_path / name).write_text("{}\n" + "x" * 60)
        with pytest.raises(ValueError, match="a line of more than 50 characters"):
            hf.load_rows(tmp_path / name)


def test_json_values_stay_as_they_are(tmp_path):
    rows = [*TEXT_ROWS, {"id": 2**70, "more": [1, 1.5, None, {"a": True}]}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    (tmp_path / "b.jsonl").write_bytes("\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode())
    assert repr(hf.load_rows("json", data_files=[tmp_path / "*.json*"])) == repr(rows * 2)
    assert repr(hf.load_rows(tmp_path / "*.jsonl")) == repr(rows)
    assert hf.load_rows(tmp_path / "a.json", split="train[1:3]") == rows[1:3]


def test_what_datasets_saves(tmp_path):
    data = datasets.Dataset.from_list(rows := LAYOUTS["chat, implicit"])
    data.to_parquet(tmp_path / "folder" / "train.parquet")
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "saved")
    for name in ("folder/train.parquet", "folder", "saved"):
        assert hf.load_rows(tmp_path / name) == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"a,b\n1,2,3\n4,5,6\n", r"Row 0 \(line 2 of a.csv\) has 3 fields.* Row 1 \(line 3"),
        ("a.csv", b'a,b\n"1\n",2\n\n3\n', r"^Row 1 \(line 5 of a.csv\) has 1 fields"),
        ("a.csv", b'a,b\n1,2\n"3,4\n5,6\n', r"Row 1 \(line 3 of a.csv\) is not valid CSV"),
        ("a.csv", b"a,a\n1,2\n", "line 1, repeats the name 'a'"),
        ("a.csv", b"a,b\n\xe9,2\n", "not utf-8 text"),
        ("a.csv", b"a;b\n1;2\n", "has ';' between the names"),
        ("a.csv", b"a,b\n  \n,\n", "has no rows"),
        ("a.jsonl", b'{"a": 1}\n{"a": \n7\n', r"Row 1 \(line 2 .* not one JSON object.* Row 2 .* is 7"),
        ("a.jsonl", b'{"a": 1, "a": 2}', "Row 0 .* repeats the name 'a'"),
        ("a.json", b'\n[{"a": 1},\n]', "Cannot read .* line [23]"),
        ("a.csv", b"Title\nprompt;chosen;rejected\na;b;c\nTotal;;\n", r"^Row 1 \(line 4 of a.csv\) has no text"),
        pytest.param("a.jsonl", b'{"a":' * 101 + b"1" + b"}" * 101, "Row 0 .* more than 100 levels", id="deep"),
        pytest.param("a.json", b"[" * 100_000, "more than 100 levels", id="deeper"),
        ("a.csv", b'prompt, chosen, rejected\na, "b", c\n', "a space after every ','"),
        ("a.jsonl.gz", b"{}", "Cannot read .*gzip"),
        ("a.parquet", b"{}", "Cannot load"),
    ],
)
def test_a_bad_file_is_reported_by_row(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        hf.load_rows(tmp_path / name)
