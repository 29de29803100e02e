import pytest

from embedsmith.errors import UserError
from embedsmith.nemo.automodel import read_train_config
from embedsmith.overrides import read_config
from embedsmith.yaml_files import check_references, read_yaml


def multiplied(first, form):
    return first + "".join(form.format(n=n + 1, ten=f"*a{n}," * 10) for n in range(10))


BAD = {
    "tab": ("a:\n\tb: 1\n", "line 2 .*spaces, not tabs"),
    "windows path": ('a: 1\ncorpus_dir: "C:\\Users\\me"\n', "line 2 .*single quotes"),
    "no-break space": ("a:\xa01\nb: 2\n", "line 2 .*plain space"),
    "cp1252": ("a: café\n".encode("cp1252"), "not UTF-8 text, at byte 6"),
    "leading zeros": ("a: '007'\ncorpus_id: 010\n", "line 2 .*010 would be read as an octal.*quotes"),
    "long number": ("a: " + "1" * 5000, "not a valid YAML"),
    "aliases": (multiplied("a0: &a0 [x]\n", "a{n}: &a{n} [{ten}]\n"), "line 6 .*100,000 values"),
    "merges": (multiplied("a0: &a0 {x: 1}\n", "a{n}: &a{n} {{<<: [{ten}]}}\n"), "100,000 values"),
    "own alias": ("a: &a [*a]", "100,000 values"),
    "nested": ("a: " + "[" * 100_000, "32 deep"),
    "large": ("#\n" * 600_000, "larger than 1 MB"),
}


@pytest.mark.parametrize("read", [read_config, read_train_config])
@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_named_with_its_line_and_the_fix(tmp_path, read, case):
    content, message = BAD[case]
    (tmp_path / "my.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"my.yaml.*{message}"):
        read(tmp_path / "my.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_aliases_and_unquoted_windows_paths_are_read(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("a: &x {in: C:\\new\\é}\r\nb: {<<: *x}\r\n".encode(encoding))
    assert read_yaml(tmp_path / "a.yaml") == {key: {"in": "C:\\new\\é"} for key in "ab"}


@pytest.mark.parametrize("form", ["${{s.a{}}}", "${{.a{}}}", "${{oc.select:s.a{},1}}"])
@pytest.mark.parametrize("join", ["".join, list])
def test_references_may_not_multiply(tmp_path, form, join):
    def values(depth):
        step = form.replace("{.", "{..") if join is list else form
        return {"s": {"a0": "x" * 100} | {f"a{n + 1}": join([step.format(n)] * 10) for n in range(depth)}}

    check_references(values(3), tmp_path)
    with pytest.raises(UserError, match="more than 1 MB"):
        check_references(values(12), tmp_path)


def test_a_config_is_checked_for_references(tmp_path):
    (tmp_path / "a.yaml").write_text("a: ${b} and so on and so forth\nb: ${a}\n")
    with pytest.raises(UserError, match="form a loop"):
        read_config(tmp_path / "a.yaml")


def test_an_unclosed_variable_stays_text(tmp_path):
    (tmp_path / "a.yaml").write_text('recipe: "${' + " " * 50_000 + '"')
    with pytest.raises(UserError, match="is not supported"):
        read_train_config(tmp_path / "a.yaml")


def test_a_file_that_may_not_be_read_is_named(tmp_path, monkeypatch):
    def refuse(_):
        raise PermissionError(13, "Permission denied")

    (path := tmp_path / "a.yaml").write_text("a: 1")
    monkeypatch.setattr(type(path), "read_bytes", refuse)  # modes do not bind root
    with pytest.raises(UserError, match=r"a\.yaml.*Permission denied"):
        read_yaml(path)
