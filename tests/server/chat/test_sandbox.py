import pytest

from manyslot.server.chat import sandbox
from manyslot.server.chat.sandbox import SandboxedTemplate
from manyslot.slots.errors import RequestError, StartupError


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** 999999999 }}", "characters"),
        ("{{ 'a'.ljust(10 ** 12) }}", "characters"),
        ("{{ 'a' | center(1000000000000) }}", "characters"),
        ("{{ '%999999999999s' % 'a' }}", "characters"),
        ("{{ '{:999999999999}'.format('a') }}", "characters"),
        ("{{ ('a' * 999999).replace('a', 'b' * 999999) }}", "characters"),
        ("{% for a in range(9999) %}{{ 'a' * 999999 }}{% endfor %}", "characters"),
        ("{% set s %}{% for a in range(9999) %}{{ 'a' * 999999 }}{% endfor %}{% endset %}", "characters"),
        ("{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% set n=namespace(l=[]) %}{% for a in range(99) %}{% set n.l=n.l + ['a' * 999999] %}{% endfor %}", "over"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_runaway_template_fails_its_request(source, reason, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_STEPS", 20_000)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS_MADE", 8 << 20)
    with pytest.raises(RequestError, match=reason):
        SandboxedTemplate(source).render({"messages": []})


def test_a_syntax_error_names_its_line():
    with pytest.raises(StartupError, match="line 2"):
        SandboxedTemplate("text\n{% for %}")


def test_it_speaks_the_jinja_of_transformers():
    source = (
        "{% for item in items %}\n  {% generation %}{{ '<' + item | tojson | safe }}{% endgeneration %}\n"
        "{{ loop.length }}{% break %}{% endfor %}"
    )
    assert SandboxedTemplate(source).render({"items": [{"b": "<é>", "a": 1}, 2]}) == '<{"b": "<é>", "a": 1}2'


def test_a_template_is_stopped_when_its_time_is_spent(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CPU_S", -1)
    with pytest.raises(RequestError, match="ran for over -1 s"):
        SandboxedTemplate("{% for a in range(999) %}{% endfor %}").render({})
