"""Small templates that write calls as today's families do, and some in ways that no model has."""

from typing import NamedTuple


class Way(NamedTuple):
    """Each field is Jinja. `call` sees `name`, `arguments` and `number`."""

    call: str
    calls: str = "%s"
    separator: str = ""
    thoughts: str = "<think>\n%s\n</think>\n\n"
    text: str = "%s"
    prompt: str = ""
    tools: str = "{{ tools | tojson }}"

    def template(self):
        each_call = (
            "{% for call in turn.tool_calls %}{% set name, arguments = call.function.name, call.function.arguments %}"
            f"{{% set number = loop.index %}}{self.call}{{% if not loop.last %}}{self.separator}{{% endif %}}"
            "{% endfor %}"
        )
        source = (
            f"{{% if tools %}}{self.tools}{{% endif %}}{{% for turn in messages %}}<|{{{{ turn.role }}}}|>"
            f"{{% if turn.reasoning_content %}}{self.thoughts % '{{ turn.reasoning_content }}'}{{% endif %}}"
            "{% if turn.role != 'assistant' %}{{ turn.content }}"
            f"{{% elif turn.content %}}{self.text % '{{ turn.content }}'}{{% endif %}}"
            f"{{% if turn.tool_calls %}}{self.calls % each_call}{{% endif %}}</s>{{% endfor %}}"
            f"{{% if add_generation_prompt %}}<|assistant|>{self.prompt}{{% endif %}}"
        )
        return MACROS + source.replace("\n", "{{ '\\n' }}")


def each(parameter, separator=""):
    between = f"{{% if not loop.last %}}{separator}{{% endif %}}"
    return f"{{% for key, value in arguments.items() %}}{parameter}{between}{{% endfor %}}"


MACROS = (
    "{% macro fenced(value) %}{% if value is string %}<|\"|>{{ value }}<|\"|>{% elif value is mapping %}{{ '{' }}"
    "{% for key in value %}{{ key }}:{{ fenced(value[key]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif value is sequence %}[{% for item in value %}{{ fenced(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
    "{% macro nested(value) %}{% if value is string %}{{ value }}{% elif value is mapping %}"
    "{% for key in value %}<|sep|><{{ key }}>{{ nested(value[key]) }}<|sep|></{{ key }}>{% endfor %}"
    "{% elif value is sequence %}{% for item in value %}<|sep|><li>{{ nested(item) }}<|sep|></li>{% endfor %}"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)
RAW = "{{ value if value is string else value | tojson }}"
RAW_OR_WORD = "{{ value | tojson if value is sequence and value is not string else value }}"
PYTHON = "{{ ([value] | string)[1:-1] }}"
JSON = "{{ arguments | tojson }}"
OBJECT = '{"name": "{{ name }}", "arguments": ' + JSON + "}"
OPEN_THOUGHTS = "{% if enable_thinking %}<think>\n{% endif %}"

WAYS = {
    "qwen": Way(
        "<tool_call>\n<function={{ name }}>\n"
        + each("<parameter={{ key }}>\n" + RAW_OR_WORD + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        separator="\n",
        prompt=OPEN_THOUGHTS,
    ),
    "gemma": Way(
        "<|tool_call>call:{{ name }}{{ fenced(arguments) }}<tool_call|>", thoughts="<|channel>thought\n%s\n<channel|>"
    ),
    "glm": Way(
        "<tool_call>{{ name }}"
        + each("<arg_key>{{ key }}</arg_key><arg_value>" + RAW + "</arg_value>")
        + "</tool_call>",
        prompt=OPEN_THOUGHTS,
    ),
    "deepseek": Way("<|call|>{{ name }}<|sep|>" + JSON + "<|done|>", "<|calls|>%s<|all_done|>", tools=""),
    "minimax": Way(
        '<invoke name="{{ name }}">\n' + each('<parameter name="{{ key }}">' + RAW + "</parameter>\n") + "</invoke>\n",
        "\n<minimax:tool_call>\n%s</minimax:tool_call>",
    ),
    "lfm": Way(
        "{{ name }}(" + each("{{ key }}=" + PYTHON, ", ") + ")", "<|tool_call_start|>[%s]<|tool_call_end|>", ", "
    ),
    "nemotron": Way(OBJECT, "<TOOLCALL>[%s]</TOOLCALL>", ", "),
    "wrapped": Way('{"name": "{{ name }}", "parameters": ' + JSON + "}", "<|action|><|plugin|>\n%s<|done|>", "\n"),
    "fenced": Way("```json\n" + OBJECT + "\n```", separator="\n"),
    "typed": Way(
        '<use tool="{{ name }}" id="call_{{ number }}">'
        + each('<with key="{{ key }}" text="{{ "yes" if value is string else "no" }}">' + RAW + "</with>")
        + "</use>"
    ),
    "cdata": Way(
        '<do name="{{ name }}">'
        + each(
            '<p name="{{ key }}">{{ "<![CDATA[" ~ value ~ "]]>" if value is string and "<" in value else value }}</p>'
        )
        + "</do>"
    ),
    "headed": Way(
        " for {{ name }}<|sep|>" + JSON,
        separator="<|done|>next",
        thoughts=" for myself<|sep|>%s<|done|>next",
        text=" for you<|sep|>%s{{ '<|done|>next' if turn.tool_calls }}",
    ),
    "elements": Way('<|sep|><run name="{{ name }}">{{ nested(arguments) }}<|sep|></run>', "<calls>%s<|sep|></calls>"),
    "optional": Way(
        "<call><name>{{ name }}</name>{% if arguments %}<args>"
        + each("<k>{{ key }}</k><v>{{ value | tojson }}</v>")
        + "</args>{% endif %}</call>"
    ),
    "terse": Way("<|call|>{{ name }}{% if arguments %}<|sep|>" + JSON + "{% endif %}<|done|>"),
    "unmarked": Way("{{ name }}(" + each("{{ key }} = " + PYTHON, ", ") + ")", "[%s]", ", "),
}
TEMPLATES = {name: way.template() for name, way in WAYS.items()}
