import pytest

from opwatch import ConfigError
from opwatch.config import load_config


def test_all_mistakes_at_once_in_the_order_of_the_file(refusal):
    text = """\
plugins:
  probe:
    mode: evry_op
    intervall: 5
    rules:
      - {match: a, bitz: 4}
      - bits: 99
  porbe:
sample_id: a
sample_id: b
devise: {}
"""
    expected = """\
the config has 8 mistakes:
watch.yaml:3: plugins.probe.mode: should be 'off', 'every_op' or 'replay', not 'evry_op'; \
did you mean 'every_op'?
    mode: evry_op
watch.yaml:4: plugins.probe: unknown key 'intervall'; did you mean 'interval'?
    intervall: 5
watch.yaml:6: plugins.probe.rules.0: unknown key 'bitz'; did you mean 'bits'?
    - {match: a, bitz: 4}
watch.yaml:7: plugins.probe.rules.1: 'match' is required
    - bits: 99
watch.yaml:7: plugins.probe.rules.1.bits: should be less than or equal to 16, not 99
    - bits: 99
watch.yaml:8: plugins.porbe: no plugin named 'porbe' is installed; did you mean 'probe'?
    porbe:
watch.yaml:10: duplicate key 'sample_id'; it is also on line 9
    sample_id: b
watch.yaml:11: unknown key 'devise'; did you mean 'device'?
    devise: {}"""
    assert refusal(text) == expected
    assert refusal(text.replace("\n", "\r\n").encode("utf-8-sig")) == expected


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("plugin:\n  probe:", 1, "did you mean 'plugins'?"),
        ("plugins:\nprobe:", 2, "put it under `plugins:`"),
        ("plugins:\n  - probe", 2, "should be a mapping of plugins"),
        ("plugins:\n  probe: false", 2, "remove the key"),
        ("plugins:\n  bare: {a: 1}", 2, "unknown key 'a'"),
        ("plugins:\n  mine:\n    use: prbe", 3, "did you mean 'probe'?"),
        ("plugins:\n  mine: {use: [a]}", 2, "should be a plugin's name"),
        ("plugins:\n  ../up: {use: probe}", 2, "cannot name a plugin's folder"),
        ("plugins:\n  events-000.jsonl: {use: probe}", 2, "cannot name a plugin's folder"),
        ("plugins:\n  probe:\n  Probe: {use: probe}", 3, "would share a folder"),
        ("plugins:\n  probe:\n    interval: yes", 3, "should be a whole number, not yes"),
        ("plugins:\n  probe:\n    interval: 1:30", 3, "should be a whole number, not '1:30'"),
        ("plugins:\n  probe:\n    interval: 1.5", 3, "should be a whole number, not 1.5"),
        ("plugins:\n  probe:\n    interval:", 3, "should be a whole number, not empty"),
        ("plugins:\n  probe:\n    rate: 0,5", 3, "should be a number, not '0,5'"),
        ("plugins:\n  probe:\n    ranks: al", 3, "'all' or a list, like [a, b], not 'al'"),
        ("plugins:\n  probe:\n    ranks:\n    - 0\n    - x", 5, "ranks.1: should be a whole"),
        ("plugins:\n  probe:\n    fields:\n      a: {mach: b, match: c}", 4, "mean 'match'?"),
        ("plugins:\n  probe:\n    by_id: true", 2, "by_id needs sample_id"),
        ("plugins:\n  probe:\n    params: [*.weight]", 3, "needs quotes"),
        ("plugins:\n  probe:\n    params: [*weight]", 3, "needs quotes"),
        ("plugins:\n\tprobe:", 2, "indent with spaces, not tabs"),
        ("plugins:\n  probe: {mode:replay}", 2, "a space after the colon"),
        ("plugins:\n  probe: {mode: replay\n", 2, "not valid YAML"),
        ("sample_id: a\n  run_dir: b", 2, "check the indentation"),
        ("sample_id: a\nrun_dir b\ndevice:", 2, "not valid YAML"),
        ('run_dir: "C:\\Users\\me"', 1, "single quotes"),
        ('run_dir: "D:\\runs"', 1, "is not a folder name"),
        ("run_dir: ''", 1, "is not a folder name"),
        ("run_dir: \u201cruns/a\u201d", 1, "curly quotes"),
        ("device:\n\u00a0\u00a0tf32: true", 2, "non-breaking space"),
        ("run_dir: a\nsample_id:\u00a0id\ndevice:", 2, "non-breaking space"),
        ("sample_id: id\u00a0", 1, "non-breaking space"),
        ("device:\n  selected_gpus: 0,0", 2, "GPU 0 is listed twice"),
        ("device:\n  selected_gpus: -1", 2, "'-1' is not a GPU id"),
        ("device:\n  selected_gpus: 0,x", 2, "'x' is not a GPU id"),
        ("device:\n  selected_gpus: true", 2, "is not a GPU id"),
        ("device:\n  memory_fraction: 1.5", 2, "less than or equal to 1, not 1.5"),
        ("device:\n  memory_mb: .nan", 2, "a finite number"),
        ("device:\n  memory_mb: 1\n  memory_fraction: 1", 1, "not both"),
        ("ragged:\n  a: {offsets: b, lengths: c}", 2, "exactly one of"),
        ("ragged:\n  a:", 2, "exactly one of"),
        ("sample_id: a\n---\nsample_id: b", 3, "a second YAML document"),
        ("- a", 1, "should be a mapping"),
        ("[a]: b", 1, "a key must be a name"),
        ("device: {<<: 1}", 1, "merges mappings only"),
        ("device: &a {<<: *a}", 1, "contains itself"),
        (b"sample_id: a\n# caf\xe9 au lait\n", 2, "UTF-8"),
        ("sample_id: a".encode("utf-16"), 1, "UTF-8"),
        ("run_dir:\u00a0a\n\nsample_id: b", 1, "non-breaking space"),
        ("```yaml\nsample_id: a\n```\n", 1, "Markdown fence"),
    ],
)
def test_a_mistake_gets_its_line_and_its_cause(refusal, text, line, words):
    message = refusal(text)
    assert message.startswith(f"watch.yaml:{line}: ")
    assert words in message.splitlines()[0]
    assert len(message.splitlines()) == 2  # the problem, and the line as it was written


def test_python_tags_run_nothing(refusal, tmp_path):
    message = refusal("run_dir: !!python/object/apply:os.mkdir [made]")
    assert "!!python/object/apply:os.mkdir is not allowed" in message
    assert not (tmp_path / "made").exists()


def test_a_dict_gets_the_same_messages_without_lines(refusal):
    assert refusal({"plugins": {"probe": {"intervall": 5, "rate": True}}}).splitlines()[1:] == [
        "plugins.probe.rate: should be a number, not True",
        "plugins.probe: unknown key 'intervall'; did you mean 'interval'?",
    ]


def test_a_dicts_flag_is_not_taken_for_a_name(refusal):
    assert refusal({"run_dir": False}) == "run_dir: should be a path, not False"
    assert "cannot name a folder where file names are" in refusal({"run_dir": "\ud800"})


def test_plugins_see_the_sound_settings_beside_a_mistake(refusal):
    message = refusal("sample_id: id\ndevice: 1\nplugins: {probe: {by_id: true}}")
    assert message.startswith("watch.yaml:2: device: should be a mapping")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("plugins.probe.mode=repaly", "did you mean 'replay'?"),
        ("plugins.probe.mod=replay", "did you mean 'mode'?"),
        ("plugins.prob=off", "there is no 'prob' to remove; did you mean 'probe'?"),
        ("probe.mode=replay", "plugins.probe"),
        ("plugins.probe.mode", "write KEY=VALUE"),
        ("a..b=1", "write KEY=VALUE"),
        ("sample_id.a=1", "sample_id is not a mapping"),
        ("sample_id=[a", "not valid YAML"),
    ],
)
def test_a_mistaken_override_is_named(refusal, override, words):
    message = refusal("sample_id: id\nplugins: {probe: }", override)
    assert message.startswith(f"--set {override}: ")
    assert words in message


def test_escape_codes_do_not_reach_the_terminal(refusal):
    message = refusal('ragged: {"\\e[31m": 1}')
    assert "\x1b" not in message
    assert "ragged.\\x1b[31m" in message


@pytest.mark.parametrize(("source", "words"), [("no.yaml", "No such file"), (".", "directory")])
def test_an_unreadable_file(source, words):
    with pytest.raises(ConfigError, match=f"^{source}: cannot read the config: .*{words}"):
        load_config(source)


def nested(levels):
    """A config that is `levels` deep in all."""
    return "plugins: {probe: {anything: " + "[" * (levels - 3) + "]" * (levels - 3) + "}}"


def test_the_limits_are_exact(load, refusal):
    assert load("#" * 2**20) == load({})
    assert "larger than 1 MiB" in refusal("#" * (2**20 + 1))
    assert "probe" in load(nested(32)).plugins
    assert "more than 32 levels" in refusal(nested(33))
    wide = "plugins: {probe: {anything: [&a [%s], " + "*a," * 98 + "%s]}}"  # 7 + 99 * 1000 nodes
    assert "probe" in load(wide % ("0," * 999, "0," * 993)).plugins
    assert "more than 100,000 nodes" in refusal(wide % ("0," * 999, "0," * 994))


def test_text_counts_each_time_that_an_alias_repeats_it(load, refusal):
    def repeated(anchored, times):
        return f"plugins: {{probe: {{anything: [&a {anchored}, {'*a,' * times}]}}}}"

    text = "x" * 100_000
    assert "probe" in load(repeated(text, 9)).plugins
    for anchored in text, f"[[{text}]]", f"{{? {text} : 1}}":
        assert "1 MiB of text, with its aliases expanded" in refusal(repeated(anchored, 10))
    for shared in text, {text: 1}:
        assert "1 MiB of text" in refusal({"plugins": {"probe": {"anything": [shared] * 11}}})


def test_input_far_past_the_limits(refusal):
    assert "32 levels" in refusal("[" * 500_000)
    assert "32 levels" in refusal("a0: &a0 []\n" + "".join(map(_link, range(1, 40))))
    bomb = "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 20))
    assert "100,000 nodes" in refusal(f"a0: &a0 x\n{bomb}")
    assert "over 100 mistakes" in refusal("".join(f"k{n}: 1\n" for n in range(500)))
    loop = {}
    loop["plugins"] = loop
    assert "32 levels" in refusal(loop)
    assert "100,000 nodes" in refusal({"a": [[0] * 1000] * 1000})


def _link(n):
    return f"a{n}: &a{n} [*a{n - 1}]\n"
