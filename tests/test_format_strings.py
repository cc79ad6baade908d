"""A row's fields as text, and format strings over them."""

import pytest

import common


@pytest.mark.parametrize(("value", "text"), [(None, ""), (True, "true"), (0, "0"), (["a", ["b", "c"]], "a b c")])
def test_a_field_as_text(value, text):
    assert common.as_text(value) == text


@pytest.mark.parametrize(("value", "message"), [({"a": 1}, "nested"), ("\ud83d", "not valid Unicode")])
def test_what_is_no_text_is_refused(value, message):
    with pytest.raises(common.Mistake, match=message):
        common.as_text(value)


def test_a_field_goes_in_as_text_and_is_never_itself_a_template():
    row = {"q": r"{a}\n", "a": {"b": ["u", "v"]}}
    assert common.fill_template(r"{{{Q}}}\n{a[b][1]}", row) == "{{a}\\n}\nv"
    with pytest.raises(common.Mistake, match=r"asks for \{a\[b\]\[2\]\}"):
        common.fill_template("{a[b][2]}", row)
