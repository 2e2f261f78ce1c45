import jinja2
import pytest

from manyslot.native.errors import StartupError
from manyslot.server.chat import sandbox
from manyslot.server.chat.sandbox import RenderLimits, SandboxedTemplate
from manyslot.slots.errors import RequestError
from tests.server.chat.histories import history, missing_from
from tests.server.chat.toy_chat import prepare


def render(source, **variables):
    return SandboxedTemplate(source).render(variables, RenderLimits())


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ '{0.__class__.__mro__}'.format('') }}", "unsafe"),
        ("{{ namespace().__class__.__mro__ }}", "unsafe"),
        ("{{ {}.get.__self__.keys() }}", "unsafe"),
        ("{% set l = [1] %}{% for a in l %}{% do l.append(1) %}{% endfor %}", "steps"),
        ("{% set l = [1] %}{% for a in range(99) %}{% do l.extend(l) %}{% endfor %}", "characters"),
        ("{% set l = [] %}{% for a in range(99) %}{% do l.append('a' * 999999) %}{% endfor %}", "characters"),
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
    monkeypatch.setattr(sandbox, "MAX_OPERATIONS", 20_000)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS_HELD", 8 << 20)
    with pytest.raises(RequestError, match=reason):
        render(source)


def test_a_syntax_error_names_its_line():
    with pytest.raises(StartupError, match="line 2"):
        SandboxedTemplate("text\n{% for %}")


def test_it_speaks_the_jinja_of_transformers():
    source = (
        "{% for item in items %}\n  {% generation %}{{ '<' + item | tojson | safe }}{% endgeneration %}\n"
        "{{ loop.length }}{% break %}{% endfor %}"
    )
    assert render(source, items=[{"b": "<é>", "a": 1}, 2]) == '<{"b": "<é>", "a": 1}2'


def test_a_template_is_stopped_when_its_time_is_spent(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CPU_S", -1)
    with pytest.raises(RequestError, match="ran for over -1 s"):
        render("{% for a in range(999) %}{% endfor %}")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{% set l = [] %}{% set _ = l.append(1) %}{% do l.extend([2, 3]) %}{{ l.pop() }}{{ l }}", "3[1, 2]"),
        ("{% set d = {} %}{% do d.update(a=1, b=2) %}{{ d.pop('a') }}{{ d }}", "1{'b': 2}"),
        ("{{ ' a,b' | lstrip | split(',') }}{{ 'a' + nothing + none }}", "['a', 'b']a"),
    ],
)
def test_it_speaks_the_jinja_of_llama_cpp(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    "body",
    [
        "{% if not ns.found %}{{ n }}{% set ns.found = n == 2 %}{% endif %}",
        "{% if ns.found %}{% else %}{{ n }}{% set ns.found = n == 2 %}{% endif %}",
        "{% if ns.found %}{% elif n > 1 %}{{ n }}{% set ns.found = true %}{% endif %}",
        "{% if ns.found %}!{% elif n == 2 %}{% set ns.found = true %}{% endif %}",
        "{% if ns.found %}!{% endif %}{% set ns.found = n == 2 %}",
        "{% if n %}{{ n }}{% endif %}",
        "{% if not loop.first %}{{ n }}{% endif %}",
    ],
)
def test_a_search_that_is_ended_early_writes_what_plain_jinja_does(body):
    source = "{% set ns = namespace(found=false) %}{% for n in range(5) %}" + body + "{% endfor %}"
    assert render(source) == jinja2.Template(source).render()


@pytest.mark.parametrize(
    "search",
    [
        "{% for other in messages[loop.index:] %}{% endfor %}",
        "{% set ns = namespace(found=false) %}{% for n in range(loop.index0 - 1, -1, -1) %}{% if not ns.found %}"
        "{% set ns.found = messages[n].get('role') != 'tool' %}{% endif %}{% endfor %}",
    ],
)
def test_a_template_may_search_a_long_chat_for_each_message(search):
    messages = history("ua" * 750 + "u")
    text = prepare("{% for turn in messages %}" + search + "{{ turn.content }}{% endfor %}", *messages).text
    assert missing_from(text, messages) == []


def test_values_that_a_template_has_let_go_do_not_count(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS_HELD", 8 << 20)
    source = (
        "{% set n = namespace(s='') %}{% for a in range(500) %}{% set n.s = n.s + 'a' * 999 %}{% endfor %}{{ n.s }}"
    )
    assert render(source) == "a" * 999 * 500
