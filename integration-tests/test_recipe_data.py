"""The recipe's files, layouts and batches."""

import bz2
import gzip
import itertools
import json
import lzma
import random
from argparse import Namespace

import datasets
import numpy as np
import pandas
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from finetune import data
from finetune.data import lines, rows, tokens
from recipe_models import byte_tokenizer, json_lines, marked

ROWS = [{"prompt": 'né, "x"\u2028=', "completion": "007"}, {"prompt": "NA", "completion": "2024-01-01\nnull"}]
EXPECTED = ['né, "x"\u2028=«007</s>»', "NA«2024-01-01\nnull</s>»"]
CSV = 'prompt,completion\n"né, ""x""\u2028=",007\nNA,"2024-01-01\nnull"\n'
FILES = {
    "a.jsonl": json_lines(*ROWS),
    "a.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=1),
    "a.csv": CSV,
    "a.tsv": ' Prompt\tCompletion\t\nné, "x"\u2028=\t007\t\n\t\t\nNA\t"2024-01-01\nnull"\n',
    "semicolons.CSV": ';prompt;completion\n0;"né, ""x""\u2028=";007\n1;NA;"2024-01-01\nnull"',
    "spaced.csv": CSV.replace(",c", ", c").replace(",0", ", 0").replace(',"', ', "'),
    "excel.csv": "sep=,\n" + CSV,
    "records [1]::2.jsonl": json_lines(*ROWS),
    "commas.tsv": CSV,
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r"), ("utf-16", "\r\n")])
def test_each_format_as_people_save_it(load, name, encoding, newline):
    assert marked(load(f"\n{FILES[name]}\n\n".replace("\n", newline).encode(encoding), name)) == EXPECTED


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files(load, name, suffix, library):
    content = library.compress(FILES[name].encode())
    assert marked(load(content, name + suffix)) == EXPECTED
    with pytest.raises(data.DataError, match="cannot be read as"):
        load(content[:-9], name + suffix)


def test_parquet_saved_data_sets_and_folders(load, tmp_path, capsys):
    (table := datasets.Dataset.from_list(ROWS)).to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "saved")
    (folder := tmp_path / "folder").mkdir()
    for name, row in zip(("train-0", "train-1", "test", "more"), 2 * ROWS, strict=True):
        (folder / f"{name}.jsonl").write_text(json_lines(row))
    for name in ("a.parquet", "saved", "folder"):
        assert marked(load(None, name)) == EXPECTED
    assert "more.jsonl is not read" in capsys.readouterr().err
    assert marked(load(None, "folder", split="test")) == EXPECTED[:1]
    with pytest.raises(data.DataError, match="Pass --split one of train, test"):
        load(None, "folder", split="dev")


def test_a_name_on_the_hub(load, tmp_path, monkeypatch):
    with pytest.raises(data.DataError, match="the Hub did not give it"):
        data.load_examples("nobody/nothing", byte_tokenizer(), 99)
    (tmp_path / "train.csv").write_text(CSV)
    config = Namespace(data_files={"train": [(tmp_path / "train.csv").as_uri()]})
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *key: {("a/b", "en"): Namespace(config=config)}[key]
    )
    assert marked(data.load_examples("a/b", byte_tokenizer(), 99, subset="en")) == EXPECTED


@pytest.mark.parametrize("name", ["a::b.parquet", "a::b.arrow"])
def test_tables_with_any_name(load, tmp_path, name):
    table = pyarrow.Table.from_pylist(ROWS)
    write = pyarrow.parquet.write_table if "parquet" in name else pyarrow.feather.write_feather
    write(table, str(tmp_path / "plain"))
    (tmp_path / "plain").rename(tmp_path / name)
    assert marked(load(None, name)) == EXPECTED


@pytest.mark.parametrize(
    "text", ["BZh is a start", "PAR1 too", "PK", "Rain, rain,\ngo away, now", "{a} and [b]"]
)
def test_a_text_may_begin_in_any_way(load, text):
    assert marked(load(text, "a.txt")) == [f"«{text}</s>»"]


@pytest.mark.parametrize("name", ["a.txt", "no_suffix"])
@pytest.mark.parametrize(
    ("content", "format"),
    [
        (json_lines(*ROWS), "json"),
        (json.dumps(ROWS, indent=1), "json"),
        (CSV, "csv"),
        ("prompt, completion\na, b", "csv"),
        ("prompt\tcompletion\tsource url\na\tb\tc", "csv"),
        ("My data\n\nPrompt;Completion\na;b", None),
        ("question,answer\na,b", None),
    ],
)
def test_records_in_a_file_that_is_named_as_text_need_their_format(load, name, content, format):
    with pytest.raises(data.DataError, match=f"its name says text. Pass --format {format or 'csv'}"):
        load(content, name)
    assert marked(load(content, name, format="text"))[0].startswith("«" + content[:5])
    assert format is None or not marked(load(content, name, format=format))[0].startswith("«")


@pytest.mark.parametrize(
    "answers",
    [
        ['"To be, or not', "plain", "plain too", 'a nail of 5"', "end"],
        ['"Hello," she said', '"whole"', "end"],
        ['"never closed', "end"],
    ],
)
def test_quotes_between_tabs_that_no_spreadsheet_wrote_are_text(load, answers):
    content = "prompt\tcompletion\n" + "".join(f"{n}\t{answer}\n" for n, answer in enumerate(answers))
    assert marked(load(content, "a.tsv")) == [f"{n}«{answer}</s>»" for n, answer in enumerate(answers)]


@pytest.mark.parametrize(("separator", "name"), [(",", "a.csv"), (";", "a.csv"), ("\t", "a.tsv")])
@pytest.mark.parametrize("columns", [["text"], ["text", "notes, or; more"], ["id", "text"]])
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(texts=st.lists(st.text('a,;"\n ', min_size=1).map("b{}b".format), min_size=1, max_size=4))
def test_whatever_pandas_exports_reads_back(load, separator, name, columns, texts):
    separator = "," if (separator, columns) == (";", ["text"]) else separator  # One column shows none.
    frame = pandas.DataFrame({column: texts if column == "text" else "x" for column in columns})
    assert marked(load(frame.to_csv(sep=separator, index=False), name)) == [f"«{text}</s>»" for text in texts]


def test_text_has_an_example_for_each_paragraph(load):
    assert marked(load("é\nb\n \n\n c, text", "a.txt")) == ["«é\nb</s>»", "« c, text</s>»"]
    assert marked(load("Input, output\n\nWell, so.", "a.txt"))[1] == "«Well, so.</s>»"
    assert marked(load(CSV[:18], "a.txt", format="text")) == ["«prompt,completion</s>»"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json"])
def test_long_text_goes_on_whatever_the_pieces_in_which_it_is_read(load, monkeypatch, name):
    text = "\n".join(f"line {n} of a text" for n in range(99))
    content = {"a.txt": text, "a.jsonl": json_lines({"text": text}), "a.json": json.dumps([{"text": text}])}
    for module in (rows, tokens):
        monkeypatch.setattr(module, "PIECE", 50)
    examples = load(content[name], name, 64, byte_tokenizer(frame="<s> $A"))
    assert "".join(marked(examples)).replace("»«", "") == f"«<s>{text}</s>»"
    assert set(examples.lengths[:-1]) == {64}


def test_what_is_cut_or_left_out_is_counted_also_from_the_cache(load, monkeypatch):
    pairs = [{"prompt": "p" * p, "completion": "c" * c} for p, c in ((1, 24), (12, 1), (1, 1))]
    load(content := json_lines(*pairs, {"text": ""}), max_length=10)
    monkeypatch.delattr(tokens, "recognise")
    assert load(content, max_length=10).preview(byte_tokenizer(), 1).splitlines() == [
        *("--- Example 1, of 10 tokens", "p[[ccccccccc]]"),
        "--- 2 examples of 13 tokens. [[This]] is trained on.",
        "1 of 4 examples were cut to --max-length 10.",
        "2 of 4 examples were left out, with nothing to train on within --max-length 10.",
    ]


ASK, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}
CHAT = "[user]hi</s>[assistant]«ho</s>»"


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"messages": [ASK, REPLY], "text": "x"}, {}, CHAT),
        ({"messages": json.dumps([ASK, REPLY])}, {}, CHAT),
        ({"messages": [ASK, {"role": "Assistant", "content": [{"type": "text", "text": "ho"}]}]}, {}, CHAT),
        ({"messages": [ASK, REPLY | {"weight": 0}, ASK, REPLY]}, {}, "[user]hi</s>[assistant]ho</s>" + CHAT),
        ({"prompt": [ASK, REPLY, ASK], "completion": [REPLY]}, {}, "[user]hi</s>[assistant]ho</s>" + CHAT),
        ({"prompt": [ASK], "completion": "ho"}, {}, CHAT),
        ({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "ho"}]}, {}, CHAT),
        ({"instruction": "hi", "input": "", "output": "ho", "system": "s"}, {}, "[system]s</s>" + CHAT),
        ({"instruction": "a", "context": "hi", "response": "ho"}, {}, CHAT.replace("hi", "a\n\nhi")),
        ({"instruction": "hi", "output": "ho", "history": [["hi", "ho"]]}, {}, 2 * CHAT),
        ({"instruction": "hi", "output": "ho", "history": "[['hi', 'ho']]"}, {}, 2 * CHAT),
        (
            {"messages": [ASK, REPLY], "tools": [{"name": "a"}], "s": "s"},
            {"tools": "", "system": "s"},
            "[system]s</s>" + CHAT,
        ),
        (
            {"messages": [ASK, REPLY | {"content": "ho</s>\n", "function_call": ""}], "system": "gpt-4"},
            {},
            CHAT,
        ),
        ({"prompt": 1, "completion": 2, "messages": "none", "text": "x"}, {}, "«x</s>»"),
        ({"Q": "hi", "A": "ho", "text": "x"}, {"instruction": "Q", "output": "A"}, CHAT),
        ({"q": "hi", "completion": "ho"}, {"prompt": "q"}, "hi«ho</s>»"),
    ],
)
def test_layouts(load, row, columns, expected):
    assert marked(load(json_lines(row), columns=columns)) == [expected]


def test_alpaca_without_a_template_and_beside_a_text(load):
    row = {"instruction": "hi", "output": "ho"}
    assert marked(load(json_lines(row), tokenizer=byte_tokenizer(None))) == ["hi\n\n«ho</s>»"]
    assert 'have a "instruction" that is not used' in load(json_lines(row | {"text": "hi ho"})).notes()


@pytest.mark.parametrize("library", ["datasets", "pandas"])
@pytest.mark.parametrize(
    "row", [{"messages": [ASK, REPLY] * 2}, {"prompt": [ASK, REPLY, ASK], "completion": [REPLY]}]
)
def test_a_chat_that_was_exported_to_csv(load, tmp_path, library, row):
    table = datasets.Dataset.from_list([row]) if library == "datasets" else pandas.DataFrame([row])
    table.to_csv(tmp_path / "a.csv")
    assert marked(load(None, "a.csv")) == marked(load(json_lines(row)))


@pytest.mark.parametrize(
    "answer", ['[{"from": "Oslo", "to": "Rome"}]', '[{"role": "admin"}]', json.dumps([ASK])]
)
def test_an_answer_in_json_is_text(load, answer):
    content = pandas.DataFrame([{"prompt": "a", "completion": answer}]).to_csv()
    assert marked(load(content, "a.csv")) == [f"a«{answer}</s>»"]


def test_messages_in_the_cells_of_a_table(load):
    prompt, completion = (json.dumps([each]).replace('"', '""') for each in (ASK, REPLY))
    assert marked(load(f'prompt,completion\n"{prompt}","{completion}"', "a.csv")) == [CHAT]


@pytest.mark.parametrize(
    ("row", "columns", "note"),
    [
        ({"prompt": "a", "completion": "b", "system": "s"}, {}, 'a "system" that is not used'),
        ({"prompt": "a", "completion": None, "text": "b"}, {}, 'a "prompt" that is not used'),
        ({"instruction": "a", "output": "b", "reasoning": "r"}, {}, 'a "reasoning" that is not used'),
        ({"instruction": "a", "output": "b", "ctx": "c"}, {"input": "cxt"}, 'no "cxt"'),
        ({"instruction": "a", "output": ""}, {}, "an empty reply"),
        ({"instruction": "[user]a</s>", "output": "b"}, {}, "in the template already"),
    ],
)
def test_what_is_doubtful_is_counted(load, row, columns, note):
    assert note in load(json_lines(row), columns=columns).notes()


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>"])
def test_nothing_is_framed_twice(load, frame):
    content = json_lines({"text": "a"}, {"text": "<s>a</s>\n"}, {"prompt": "<s>a", "completion": "b"})
    examples = load(content, tokenizer=byte_tokenizer(frame=frame))
    assert marked(examples) == ["«<s>a</s>»", "«<s>a</s>\n»", "<s>a«b</s>»"]


def chat(*messages):
    return json.dumps({"messages": [ASK, *messages]}).encode()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "open', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"id": ' + b"1" * 5000 + b"}", "not JSON"),
        (b'{"txt": "a"}', 'it has "txt", and needs one of'),
        (b'{"prompt": "a", "completion": null}', r'"completion" \(empty\)'),
        (b'{"prompt": "a", "completion": 4}', '"completion" must be a string'),
        (b'"a"', "expected an object with named fields"),
        (b'{"text": "\\ud800"}', "half of a surrogate pair"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        (chat({"role": "assistant"}), "each message needs"),
        (chat(), 'no message with the role "assistant"'),
        (chat(REPLY, ASK, REPLY | {"role": "asistant"}), '"asistant" stands where a reply would'),
        (chat(REPLY | {"content": [{"type": "image"}]}), "Only text"),
        (chat(REPLY | {"tool_calls": [{"name": "tide", "arguments": "{"}]}), "arguments are not JSON"),
        (chat(REPLY | {"tool_calls": [{"name": "tide"}]}), "drops tool calls"),
        (chat(REPLY)[:-1] + b', "tools": [{"name": "tide"}]}', "drops the list of tools"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_line_is_named(load, line, message):
    with pytest.raises(data.DataError, match=f"data.jsonl, line 2: .*{message}"):
        load(b'{"text": "fine"}\n' + line)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text": "a"},\n{"text": "b"},]', "not JSON .*line 2, column 15"),
        ("a.json", '[{"text": "a"}', "not JSON"),
        ("a.json", '[{"text": "a"}] [{"text": "b"}]', "not JSON .Extra data"),
        ("a.json", "[]", "nothing to train on"),
        ("a.jsonl", "", "nothing to train on"),
        ("a.csv", 'text\n"a\nb"\nc, d', "line 4: more values than the header"),
        ("a.csv", 'text\na\n"b\nc', "line 3: not CSV"),
        ("a.tsv", 'prompt\tcompletion\tid\na\t"b\t1\nc\td"\ne\tf', "line 2: a quote joins 2 lines"),
        ("a.csv", "prompt,completion\n\"[{'role': 'user', 'content': 'a...\",b", 'the chat in "prompt"'),
        ("a.csv", "text\n\"[{'role': 'user', 'content': 'a'}]\"", "--columns messages=text"),
        ("a.csv", "text,Text\na,b", "line 1: two columns have one name"),
        ("a.csv", "prompt,completion\na,", r'line 2: .*"completion" \(empty\)'),
        ("a.csv", "question,answer\na,b", "--columns instruction=question"),
        ("a.parquet", "PAR1\x15\0PAR1", "cannot be read as parquet"),
        ("a.xlsx", "PK\3\4\0", "save a spreadsheet as CSV"),
        ("missing.csv", None, "is not a file"),
    ],
)
def test_a_bad_file_is_named(load, name, content, message):
    with pytest.raises(data.DataError, match=f"{name}.*{message}"):
        load(content, name)


def test_an_oversized_row(load, monkeypatch):
    monkeypatch.setattr(lines, "MOST_CHARACTERS", 3)
    with pytest.raises(data.DataError, match="line 1: over 3 characters"):
        load("long", "a.txt")


def test_held_out_examples_are_not_trained_on(load):
    examples = load(json_lines(*({"text": str(n)} for n in range(20))))
    kept, held = examples.hold_out(0.25, seed=1)
    assert (len(held), sorted(marked(kept) + marked(held))) == (5, sorted(marked(examples)))
    with pytest.raises(data.DataError, match="leaves none"):
        examples.hold_out(20, seed=1)


def planned(lengths, size=1, skipped=0, **options):
    options = Namespace(**{"seed": 0, "epochs": None, "pack": None, "batch_size": 1} | options)
    return data.plan_steps(np.array(lengths), options, size, skipped)


@given(count=st.integers(1, 30), size=st.integers(1, 9), seed=st.integers(-5, 5))
def test_steps_have_the_order_of_the_first_release(count, size, seed):
    shuffler, queue = random.Random(seed), []
    for (batch,) in itertools.islice(planned([2] * count, seed=seed, batch_size=size), 40):
        while len(queue) < size:
            queue += shuffler.sample(range(count), count)
        assert batch == [queue.pop() for _ in range(size)]


@given(
    lengths=st.lists(st.integers(2, 20), min_size=1, max_size=60),
    options=st.fixed_dictionaries({"pack": st.sampled_from([None, 20, 50]), "batch_size": st.integers(1, 5)}),
    size=st.integers(1, 3),
)
def test_an_epoch_has_each_example_once_and_resumes_anywhere(lengths, options, size):
    steps = list(planned(lengths, size, epochs=2, **options))
    batches = list(itertools.chain(*steps))
    order = list(itertools.chain(*batches))
    assert sorted(order[: len(lengths)]) == sorted(order[len(lengths) :]) == list(range(len(lengths)))
    assert list(planned(lengths, size, len(steps[0]), epochs=2, **options)) == steps[1:]
    half = list(planned(lengths, size, epochs=0.5, **options))
    assert half == steps[: len(half)]
    largest = [len(example.ids) for example in data.largest_batch(np.array(lengths), steps, is_padded=False)]
    for batch in ([lengths[index] for index in batch] for batch in batches):
        assert sum(batch) <= (options["pack"] or 100)
        assert all(measure(batch) <= measure(largest) for measure in (len, sum, max))


def test_packed_batches_are_full():
    lengths = np.random.default_rng(0).integers(10, 385, 2000)
    assert lengths.sum() / len(list(planned(lengths, epochs=1, pack=768))) > 0.98 * 768
