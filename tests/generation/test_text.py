import json

import pytest

import ipusim
from support.decoders import END, PIECES, RECITED, reciter, session

TURNS = "{{ bos_token }}{% for each in messages %}{{ each.content }}{% endfor %}"


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    return session(reciter(tmp_path_factory.mktemp("reciter")), batch_size=2, tiles=1)


def pieces(folder, prompt, **keywords):
    return "".join(PIECES[token] for token in session(folder).tokenize(prompt, **keywords))


def test_each_prompt_stops_at_its_end_token(reciting):
    long, short = reciting.generate(["a", "c"])
    assert (long.text, short.text) == (RECITED, "\nd")
    assert (long.tokens, short.tokens) == (list(range(3, END + 1)), list(range(END - 2, END + 1)))
    assert short.logits.shape == (3, len(PIECES))
    assert reciting.generate("c", 5, ignore_eos=True)[0].text == "\ndef"


def test_tokens_are_reported_as_they_come(reciting):
    seen = []
    reciting.generate(["b", "d"], 4, on_token=lambda row, so_far: seen.append((row, so_far.text)))
    assert seen == [(0, "\ufffd"), (1, ""), (0, "\ufffd\ufffd"), (0, "€"), (0, "€\t")]


def test_the_generation_config_has_the_last_word_on_end_tokens(tmp_path):
    (reciter(tmp_path) / "generation_config.json").write_text(json.dumps({"eos_token_id": [4, 15]}))
    assert [each.text for each in session(tmp_path, tiles=1).generate(["a", "d"])] == [" b", "ef"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS + "{% if add_generation_prompt %}\n{{ eos_token }}{% endif %}", "<s>a▁b</s>"),
        ([{"name": "tool_use", "template": "f"}, {"name": "default", "template": TURNS}], "<s>a▁b"),
        ("{% if tools is not none %}f{% endif %}c {%- generation -%} d {%- endgeneration %}", "cd"),
    ],
)
def test_a_chat_template_writes_the_special_tokens_itself(template, expected, tmp_path):
    reciter(tmp_path, chat_template=template, bos_token="<s>", eos_token={"content": "</s>"})
    assert pieces(tmp_path, "a b", chat=True) == expected
    assert pieces(tmp_path, "a b") == "<s>a▁b"
    (tmp_path / "chat_template.jinja").write_text("e{{ messages[0].content }}")
    assert pieces(tmp_path, "a b", chat=True) == "ea▁b"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        ("{% if %}", "chat template of .* failed"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ range(10 ** 9) | list }}", "Range too big"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_an_error(template, cause, tmp_path):
    with pytest.raises(ipusim.Error, match=cause):
        pieces(reciter(tmp_path, chat_template=template), "a", chat=True)


def test_a_damaged_tokenizer_or_prompt_is_an_error(tmp_path):
    with pytest.raises(ipusim.Error, match="not valid Unicode"):
        pieces(reciter(tmp_path), "\udcff")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ipusim.Error, match=r"tokenizer\.json of .* is damaged"):
        pieces(tmp_path, "a")
