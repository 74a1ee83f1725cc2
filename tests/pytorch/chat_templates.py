"""Small chat templates, each with the habits of one model family."""

CHATML = """
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# Writes BOS, trims, quotes arguments that are a string, and ends a tool call with a token of its own.
LLAMA = """
{{- bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{{- '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' }}
{%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}<|eom_id|>
{%- else %}{{ m.content | trim }}<|eot_id|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""

# Has no generation prompt, moves the system's text and the tools to the last question, and wants alternation.
MISTRAL = """
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
{%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- endfor %}
{{- bos_token }}
{%- for m in turns %}
{%- if m.role == 'user' %}
{%- set last = not turns[loop.index:] | selectattr('role', 'eq', 'user') | list %}
{%- if last and tools %}{{ tools | tojson }}{% endif %}
{{- '[INST] ' }}
{%- if last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
{{- m.content + '[/INST]' }}
{%- elif m.role == 'tool' %}{{ '[RESULT]' + m.content + '[/RESULT]' }}
{%- elif m.tool_calls %}{{ '[CALLS]' + m.tool_calls[0].function | tojson + eos_token }}
{%- else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}
{%- endfor %}"""

# Renames the role, takes parts, and ends a turn with another token than EOS.
GEMMA = """
{{- bos_token }}
{%- for m in messages %}
{%- if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}
{{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}
{%- if m.content is string %}{{ m.content | trim }}
{%- else %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}
{{- '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# Keeps reasoning only after the last question, and gives the last turn an empty block of it.
QWEN = """
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' %}
{%- set thought = m.reasoning_content or
    (m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '') %}
{%- if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list and (thought or loop.last) %}
{{- '<think>\n' + thought.strip() + '\n</think>\n\n' }}
{%- endif %}
{{- m.content.split('</think>')[-1].lstrip('\n') }}
{%- for call in m.tool_calls %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# Ends each turn with a token, and the whole chat with EOS as well.
PHI = CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}")

# Has plain words for headers, and EOS only at the very end.
PLAIN = """
{%- for m in messages %}{{ m.role + ': ' + m.content + ('' if loop.last else '\n\n') }}{% endfor %}
{{- '\n\nassistant:' if add_generation_prompt else eos_token }}"""


def marked(assistant_turn):
    """ChatML with marks where the argument has [ and ], inside a macro."""
    turn = assistant_turn.replace("[", "{% generation %}").replace("]", "{% endgeneration %}")
    turn = turn.replace("\n", "{{ '\\n' }}").replace("TEXT", "{{ m.content }}")
    return (
        "{% macro answer(m) %}" + turn + "{% endmacro %}"
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ answer(m) }}{% else %}"
        "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
