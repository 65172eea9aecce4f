import csv
import gzip
import io
import json
from datetime import date

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from places import CASES
from runs import write_jsonl

from grpo_flow.grpo_stages.config.loading import load_config
from grpo_flow.grpo_stages.core import text_files
from grpo_flow.grpo_stages.core.prompts import as_text
from grpo_flow.grpo_stages.core.text_files import MAX_ROW_CHARACTERS
from grpo_flow.grpo_stages.data.lengths import LengthCheck
from grpo_flow.grpo_stages.data.prompt_needs import PromptNeeds
from grpo_flow.grpo_stages.data.prompt_sets import load_prompt_sets
from grpo_flow.grpo_stages.data.prompt_table import PromptTable
from grpo_flow.grpo_stages.data.readers.json_rows import MAX_NESTING
from grpo_flow.grpo_stages.data.rendering import Renderer
from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.rewards.math.references import reference_answer
from grpo_flow.storage import UserError

PROMPTS = CASES / "prompts"
CLEAN = [tuple(json.loads(line).values()) for line in (PROMPTS / "clean.jsonl").read_text().splitlines()]
TOKENIZER = make_tokenizer()
TODAY = date(2030, 1, 2)


def load(path, *overrides, tokenizer=TOKENIZER):
    config = load_config(
        "tiny", [f"data={{train: '{path}'}}", "sft=null", "evaluation.max_prompts=0", *overrides]
    )
    renderer = Renderer(tokenizer, config.data.system_prompt, config.data.chat_template, TODAY)
    return load_prompt_sets(config.data, PromptNeeds.of(config), renderer, 2048, reference_answer)


def read(path, *overrides):
    return [(as_text(row["prompt"]), row["answer"]) for row in load(path, *overrides).train.preview]


def chat_tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    return tokenizer


@pytest.mark.parametrize(
    "name", ["late_string.jsonl", "trl_conversational.jsonl", "array.json", "verl.parquet", "spreadsheet.csv"]
)
def test_every_layout_gives_the_clean_prompts(name, cli):
    code, output, _ = cli("check", "tiny", "--json", "--set", f"data.train={PROMPTS / name}")
    train = json.loads(output)["train"]
    assert (code, train["rows"], train["kept"]) == (0, 4, 4)
    last_turns = [
        row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][-1]["content"]
        for row in train["preview"]
    ]
    assert list(zip(last_turns, (row["answer"] for row in train["preview"]), strict=True)) == CLEAN


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("broken_line.jsonl", ["broken_line.jsonl, line 2"]),
        ("unknown_columns.jsonl", ["'left', 'right'", "data.prompt_column"]),
        ("two_prompt_columns.jsonl", ["question", "problem", "data.prompt_column"]),
    ],
)
def test_a_bad_file_is_refused_by_check_and_by_train(name, words, cli, tmp_path):
    for command in (["check", "tiny"], ["train", "tiny", "--direct", "--run", tmp_path]):
        code, _, error = cli(*command, "--set", f"data.train={PROMPTS / name}")
        assert code == 2
        assert all(word in error for word in words)


def test_a_setting_picks_other_columns():
    assert (
        read(PROMPTS / "unknown_columns.jsonl", "data.prompt_column=LEFT", "data.answer_column=right")
        == CLEAN
    )


texts = st.text(st.sampled_from("abé7 ,;|\t\n\"'\\{}[€"), max_size=12).map(lambda text: f"Q{text}?")
answers = st.sampled_from(["007", "1,234", "1.50", "-0", "3/2", "1e5", "42", "123456789012345678901234"])
tables = st.lists(st.tuples(texts, answers), min_size=1, max_size=6)


def named(encoding):
    """A few random letters are too little to tell a code page by. Unicode is always found."""
    return [] if encoding.startswith("utf") else [f"data.train.encoding={encoding}"]


encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])


@given(
    tables,
    st.sampled_from(",;\t|"),
    encodings,
    st.sampled_from(["", "sep=%s\n", "Problems, week 3\n\n", "\n%s\n"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_delimited_table_reads_back(tmp_path_factory, rows, delimiter, encoding, preamble, newline):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [("Question ", "ANSWER"), *rows, ("", "")]
    )
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_text(preamble.replace("%s", delimiter) + text.getvalue(), encoding=encoding, newline=newline)
    assert read(path, *named(encoding)) == rows


@given(tables, encodings, st.sampled_from(["lines", "array", "indented", "stream", "wrapped", "columns"]))
def test_any_json_table_reads_back(tmp_path_factory, rows, encoding, form):
    objects = [{"Problem": prompt, "answer": answer} for prompt, answer in rows]
    text = {
        "lines": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in objects),
        "array": json.dumps(objects),
        "indented": json.dumps(objects, indent=2, ensure_ascii=False),
        "stream": "\n".join(json.dumps(row, indent=1) for row in objects),
        "wrapped": json.dumps({"version": 1, "data": objects}, indent=1),
        "columns": pd.DataFrame(objects).to_json(),
    }[form]
    path = tmp_path_factory.getbasetemp() / "table.json"
    path.write_text(text, encoding=encoding)
    assert read(path, *named(encoding)) == rows


@given(st.sampled_from(["clean.jsonl", "array.json", "spreadsheet.csv", "verl.parquet"]), st.data())
def test_a_damaged_file_is_read_or_explained(tmp_path_factory, name, data):
    content, path = (PROMPTS / name).read_bytes(), tmp_path_factory.getbasetemp() / name
    cut = data.draw(st.integers(0, len(content)))
    path.write_bytes(
        content[:cut] + data.draw(st.binary(max_size=3)) + content[cut + data.draw(st.integers(0, 9)) :]
    )
    try:
        assert load(path).train.rows >= 1
    except UserError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Zoë paid 3 € for a crème brûlée at the café. How much do two cost?"),
        ("cp1251", "Сколько яблок осталось после обеда?"),
        ("cp932", "りんごが三個あります。半分はいくつですか。"),
    ],
)
def test_other_windows_code_pages_are_found_and_reported(tmp_path, encoding, text, caplog):
    (tmp_path / "a.csv").write_text(f"question,answer\n{text},1\n", encoding=encoding)
    assert read(tmp_path / "a.csv") == [(text, "1")]
    assert all(words in caplog.text for words in (f"is read as {encoding}", text, "`encoding`"))


def test_a_guess_on_too_little_text_is_named_and_the_setting_settles_it(tmp_path, caplog):
    prompt = "3\uff0b4は\uff1f"
    (tmp_path / "a.csv").write_text(f"question,answer\n{prompt},7\n", encoding="cp932")
    ((guessed, _),) = read(tmp_path / "a.csv")
    assert repr(guessed) in caplog.text and "`encoding`" in caplog.text
    caplog.clear()
    assert read(tmp_path / "a.csv", "data.train.encoding=cp932") == [(prompt, "7")]
    assert not caplog.text
    with pytest.raises(UserError, match=r"a\.csv is not text in utf-8.*`encoding`"):
        read(tmp_path / "a.csv", "data.train.encoding=utf-8")


def test_utf_8_that_begins_as_ascii_is_read_with_no_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(text_files, "EXAMINED_BYTES", 20)
    (tmp_path / "a.csv").write_text("question,answer\nplain \x1b,1\ncafé,2\n")
    assert read(tmp_path / "a.csv") == [("plain \x1b", "1"), ("café", "2")]
    assert not caplog.text


def test_a_late_string_or_null_among_integers_loads_and_json_numbers_stay_as_typed(tmp_path):
    lines = [
        f'{{"prompt": "p{n}", "answer": {a}}}'
        for n, a in enumerate([*range(3000), '"1,234"', "null", "1.50"])
    ]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    train = load(tmp_path / "a.jsonl.gz").train
    assert train.table["answer"].to_pylist()[-3:] == ["2999", "1,234", "1.50"]
    assert train.problems == {"unreadable_gold": 1}


def test_saved_and_hub_data_sets_are_read_by_split(tmp_path, monkeypatch):
    import datasets

    frames = {"train": pd.DataFrame(CLEAN, columns=["question", "answer"])}
    frames["extra"] = frames["train"][:1]
    saved = datasets.DatasetDict(
        {name: datasets.Dataset.from_pandas(frame) for name, frame in frames.items()}
    )
    saved.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == read(tmp_path / "saved/train") == CLEAN
    assert read(tmp_path / "saved", "data.train.split=extra") == CLEAN[:1]
    with pytest.raises(UserError, match="has the splits train, extra"):
        read(tmp_path / "saved", "data.train.split=test")

    # A data set's repository in a folder, which `load_dataset` reads as it does one on the hub.
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "hub").mkdir()
    frames["extra"].to_parquet(tmp_path / "hub/x.parquet")
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - split: extra\n    path: x.parquet\n---\n"
    (tmp_path / "hub/README.md").write_text(card)
    assert (
        read("unused", f"data.train={{dataset: {tmp_path / 'hub'}, subset: main, split: extra}}") == CLEAN[:1]
    )
    with pytest.raises(UserError, match="Cannot load the data set"):
        read("unused", f"data.train={{dataset: {tmp_path / 'hub'}, subset: other}}")


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"problem": "p", "solution": r"So $\boxed{4}$.", "level": 1}, "p", r"So $\boxed{4}$."),
        ({"problem": "p", "solution": r"So $\boxed{4}$.", "answer": "4"}, "p", "4"),
        ({"question": "p", "prompt": "Solve: p", "answer": "4"}, "Solve: p", "4"),
        (
            {
                "question": "p",
                "prompt": [{"role": "user", "content": [{"type": "text", "text": "q"}]}],
                "answer": 4,
            },
            "q",
            "4",
        ),
        (
            {
                "messages": [{"role": "user", "content": "p"}, {"role": "assistant", "content": "4"}],
                "gold": [4],
            },
            "p",
            "4",
        ),
        ({"prompt": "[{'role': 'user', 'content': 'p'}]", "Ground Truth": "4"}, "p", "4"),
    ],
)
def test_usual_layouts_need_no_setting(tmp_path, row, prompt, answer):
    assert read(write_jsonl(tmp_path / "a.jsonl", [row])) == [(prompt, answer)]


def test_a_decimal_comma_is_reported(tmp_path):
    (tmp_path / "a.csv").write_text("question;answer\np;1,5\nq;1.234,5\nr;1,234\n")
    assert load(tmp_path / "a.csv").train.problems == {"comma_gold": 2}


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_every_json_that_pandas_writes_with_names(tmp_path, orient):
    pd.DataFrame(CLEAN, columns=["question", "answer"], index=[5, 7, 8, 9]).to_json(
        tmp_path / "a.json", orient=orient
    )
    assert read(tmp_path / "a.json") == CLEAN


def test_parquet_types_and_messages_that_pandas_printed(tmp_path):
    pd.DataFrame({"prompt": [b"p"], "answer": pd.Series([0.1], dtype="float32")}).to_parquet(
        tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == [("p", "0.1")]
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "p"}]
    pd.DataFrame({"prompt": [chat], "answer": [1]}).to_parquet(tmp_path / "b.parquet")
    pd.read_parquet(tmp_path / "b.parquet").to_csv(tmp_path / "b.csv")
    assert read(tmp_path / "b.csv") == [("s\n\np", "1")]


def test_other_columns_keep_their_types(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,words,code\np,1/2,30,007\nq,3,40,8\n")
    train = load(tmp_path / "a.csv").train
    table = PromptTable(train.table, train.summary())
    assert table.columns(*table.take([0])) == {"question": "p", "answer": "1/2", "words": 30, "code": "007"}


def test_what_is_left_out_is_counted_and_duplicates_never_straddle_the_split(tmp_path):
    rows = [{"prompt": f"{n} + 1", "answer": n + 1} for n in range(40)]
    extra = [
        {"prompt": " ", "answer": 1},
        {"prompt": "why", "answer": "see above"},
        {"prompt": "x" * 1025, "answer": 1},
    ]
    path = write_jsonl(
        tmp_path / "a.jsonl", rows + [row | {"prompt": f" {row['prompt']}\n"} for row in rows] + extra
    )
    sets = load(path, "evaluation.max_prompts=100")
    assert sets.train.problems == {"duplicate": 40, "empty": 1, "unreadable_gold": 1, "too_long": 1}
    train, test = (part.table["prompt"].to_pylist() for part in (sets.train, sets.test))
    assert (len(train), len(test), len({*train, *test})) == (36, 4, 40)
    assert "40 duplicate (first at line 41)" in next(sets.describe())

    sets = load(path, f"data.test={write_jsonl(tmp_path / 'b.jsonl', rows[:5])}")
    assert (sets.train.problems["in_test_set"], sets.train.table.num_rows) == (10, 35)


def test_too_few_prompts_are_a_warning_in_check_and_an_error_in_train(tmp_path, cli):
    setting = f"data={{train: {write_jsonl(tmp_path / 'a.jsonl', [{'prompt': '1+1=', 'answer': 2}])}}}"
    code, output, _ = cli("check", "tiny", "--set", setting)
    assert code == 0
    assert "Warning: One prompt is too few" in output
    assert cli("train", "tiny", "--direct", "--run", tmp_path / "run", "--set", setting)[0] == 2


def test_length_is_checked_after_templating(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * size, "answer": 1} for size in (20, 40)])
    limit = "data.max_prompt_tokens=50"
    assert load(path, limit).train.table.num_rows == 2
    assert load(path, limit, tokenizer=chat_tokenizer()).train.problems == {"too_long": 1}
    assert load(path, limit, "data.system_prompt=Be brief, and right.").train.problems == {"too_long": 1}


@given(st.text(min_size=1, max_size=30), st.integers(20, 90))
def test_the_shortcut_for_short_prompts_agrees_with_tokenizing(chat, text, limit):
    lengths = LengthCheck(chat, limit)
    tokens = len(chat.ids(text))
    assert lengths.fits(text) == (tokens <= limit)
    assert tokens > limit or tokens <= lengths.longest <= limit


@pytest.fixture(scope="module")
def chat():
    return Renderer(chat_tokenizer(), "S", True, TODAY)


def test_rendering(chat):
    begun = [
        {"role": "system", "content": "own"},
        {"role": "user", "content": "p"},
        {"role": "assistant", "content": "So"},
    ]
    assert chat.text("p") == "2030[system]S[user]p[assistant]"
    assert chat.text(begun) == "2030[system]own[user]p[assistant]So"
    assert Renderer(chat.tokenizer, None, False, TODAY).text("p") == "p"
    assert Renderer(TOKENIZER, "S", True, TODAY).text([{"role": "user", "content": "p"}]) == "S\n\np"
    with pytest.raises(UserError, match="chat template rejects"):
        LengthCheck(chat, 100).fits([{"role": "tool", "content": "p"}])


def test_the_template_fills_columns_once_and_leaves_latex_alone(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "Is {unit} \\1?", "unit": "kg", "answer": 1}])
    train = load(path, r"data.prompt_template='{prompt} In {unit}, as \boxed{answer} or \frac{a}{b}.'").train
    assert train.table["prompt"].to_pylist() == [r"Is {unit} \1? In kg, as \boxed{answer} or \frac{a}{b}."]
    assert train.preview[0]["prompt"] == "Is {unit} \\1?"
    with pytest.raises(UserError, match=r"has no \{prompt\}"):
        load(path, "data.prompt_template='{questoin}'")
    with pytest.raises(UserError, match="shows the model the reference"):
        load(path, "data.prompt_template='{prompt} {answer}'")


def test_check_shows_a_prompt_as_text_and_an_estimate(tmp_path, cli):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "[red]\x1b[2J 1+1", "answer": 2}])
    code, output, _ = cli("check", "quickstart", "--set", f"data.train={path}")
    assert code == 0
    assert "<|im_start|>user\n[red]\\x1b[2J 1+1<|im_end|>" in output
    assert "policy and optimizer 1.6" in output  # 134.5 million weights and two moments, of 4 bytes.


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", '{"prompt": "p"}', "none is a reference answer"),
        ("a.jsonl", '{"prompt": "p", "answer": 1}\n{"text": "q"}', "line 2 has no 'prompt'"),
        ("a.jsonl", '{"prompt": "p", "answer": 1}\n"q"', "line 2 is not an object"),
        ("a.jsonl", '{"prompt": "\\ud83d", "answer": 1}', "surrogate"),
        ("a.jsonl", '{"prompt": [{"content": "p"}], "answer": 1}', "no role"),
        ("a.json", '[{"prompt": "p", "answer": 1},\n', "does not end"),
        ("a.csv", "prompt,answer\np,1\nq, and r,2", "line 3 has 3 cells"),
        ("a.csv", 'prompt,answer\n"p,1\nq,2', "line 2 has an unbalanced quote"),
        ("a.csv", "prompt,answer,answer\np,1,2", "two columns"),
        ("a.parquet", "text", "as Parquet"),
        ("a.xlsx", "", "as a workbook"),
        ("a.docx", "", "not of a known type"),
        pytest.param(
            "a.jsonl", '{"prompt": %s}' % ("[" * MAX_NESTING + "]" * MAX_NESTING), "nested", id="deep"
        ),
        pytest.param("a.json", '[{"prompt": ' + "[" * 10**6, "nested", id="endlessly deep"),
        pytest.param(
            "a.jsonl", '{"prompt": "%s"}' % ("x" * MAX_ROW_CHARACTERS), "characters", id="long json"
        ),
        pytest.param(
            "a.csv", "prompt,answer\n" + "x" * MAX_ROW_CHARACTERS + ",1", "characters", id="long csv"
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=words):
        load(tmp_path / name)
