"""Turn the records of a JSON dataset into texts and chats: OpenAI's, ShareGPT's, Alpaca's and TRL's layouts."""

import json
import re
from collections.abc import Iterator, Sequence
from json import JSONDecodeError

from quantkit.core.checkpoint import Json
from quantkit.core.errors import TextError

Document = str | Json
"""Plain text, or a chat as the `conversation` and `tools` arguments of `apply_chat_template`."""

# A file may hold hundreds of megabytes, so its start is matched where `lstrip` or `partition` would copy the rest.
_FIRST_OBJECT, _ARRAY = re.compile(r"\s*+(\{.*)"), re.compile(r"\s*+\[")
_CHAT_KEYS = "messages", "conversations", "conversation"
_QUESTION_KEYS, _ANSWER_KEYS = ("instruction", "prompt", "question"), ("output", "response", "answer")
_TEXT_KEYS = "text", "completion", *_QUESTION_KEYS, *_ANSWER_KEYS
_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "function_call"), "assistant")
_ROLES = "system", "developer", "user", "assistant", "tool"
_LAYOUTS = (
    '"text", "messages" that each have a "role", ShareGPT\'s "conversations", '
    '"instruction" with "output" and any "history" as pairs, '
    'or "prompt" with "completion"'
)


def holds_records(content: str) -> bool:
    """Whether a file's first line is a record with "text" or "messages", which marks JSON Lines under any name."""
    try:
        first = json.loads(line[1]) if (line := _FIRST_OBJECT.match(content)) else {}
        return "text" in first or "messages" in first
    except (ValueError, RecursionError):
        return False


def read_records(content: str, name: str) -> Iterator[Document]:
    """Yield a document for each record of JSON Lines or of one JSON array."""
    is_array = bool(_ARRAY.match(content))
    for number, text in enumerate([content] if is_array else content.split("\n"), 1):
        where = name if is_array else f"Line {number} of {name}"
        try:
            if is_array:
                yield from (
                    _document(item, f"Item {index} of {name}") for index, item in enumerate(json.loads(text), 1)
                )
            elif text.strip():
                yield _document(json.loads(text), where)
        except (ValueError, RecursionError) as error:
            fault = (
                f"{error.msg}: column {error.colno}" if isinstance(error, JSONDecodeError) and not is_array else error
            )
            raise TextError(
                f"{where} is not valid JSON: {fault}. Give one array, or one object on each line."
            ) from None


def _document(record: object, where: str) -> Document:
    try:
        document = _parse(record)
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise TextError(f"{where} has an unpaired surrogate, which is not valid Unicode. Remove it.") from None
    if document is None:
        raise TextError(f"{where} has {_describe_fault(record)}.")
    return document


def _describe_fault(record: object) -> str:
    if not isinstance(record, dict):
        return f"{record!r:.40}, but needs {_LAYOUTS}"
    for key in (key for key in _CHAT_KEYS if isinstance(record.get(key), list)):
        for turn in (turn for turn in record[key] if not _message(turn)):
            return f'{json.dumps(turn):.80} in "{key}". A turn needs a "role", or ShareGPT\'s "from" and "value"'
    return f"the keys {', '.join(record):.80}, but needs {_LAYOUTS}"


def _parse(record: object) -> Document | None:
    """Return None for an unknown layout. Exported tables have null in the columns that a record does not use."""
    if not isinstance(record, dict):
        return record if isinstance(record, str) else _chat(record, {})
    fields = {key: value for key, value in record.items() if value is not None}
    match fields:  # These two come first and stay as they are, since recorded digests depend on them.
        case {"messages": [*turns]} if all(isinstance(turn, dict) and "role" in turn for turn in turns):
            return _chat(turns, {"tools": fields.get("tools")})
        case {"text": str() as text}:
            return text
    for key in _CHAT_KEYS:
        if (chat := _chat(fields.get(key), fields)) is not None:
            return chat
    match fields:
        case {"prompt": str() as prompt, "completion": str() as completion}:
            return prompt + completion
        case {"prompt": [*prompt], "completion": [*completion]}:
            return _chat([*prompt, *completion], fields)
    question, answer = (_strings(fields, *keys) for keys in (_QUESTION_KEYS, _ANSWER_KEYS))
    if question and answer:
        asked = "\n\n".join(filter(None, [question[0], *_strings(fields, "input", "context")]))
        history = fields.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            return None
        pairs = ((("user", said), ("assistant", reply)) for said, reply in [*history, (asked, answer[0])])
        return _chat([{"role": role, "content": text} for pair in pairs for role, text in pair], fields)
    has_null_text = not (record.keys() - fields.keys()).isdisjoint(_TEXT_KEYS)
    return "" if has_null_text and not any(fields.get(key) for key in _CHAT_KEYS) else None


def _strings(fields: Json, *keys: str) -> list[str]:
    return [fields[key] for key in keys if isinstance(fields.get(key), str)]


def _chat(turns: object, fields: Json) -> Document | None:
    if not isinstance(turns, list) or not all(messages := [_message(turn) for turn in turns]):
        return None
    if not messages:
        return ""
    system = next(filter(None, _strings(fields, "system", "system_prompt")), "")
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    return {"conversation": messages, "tools": fields.get("tools")}


def _message(turn: object) -> Json:
    """Return an empty message for anything but a turn of a chat."""
    match turn:
        case dict() if "role" in turn:
            return turn
        case {"from": str() as speaker, "value": content}:
            speaker = speaker.strip().lower()
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": content}
    return {}


def chat_warnings(documents: Sequence[Document], name: str) -> Iterator[str]:
    """Warn of the messages that a chat template may drop with no error."""
    messages = [message for each in documents if not isinstance(each, str) for message in each["conversation"]]
    if roles := [message["role"] for message in messages if message["role"] not in _ROLES]:
        yield (
            f"In {name}, {len(roles):,} of the messages have a role such as {roles[0]!r:.40}, which the chat template "
            f"may leave out. The usual roles are {', '.join(_ROLES)}."
        )
    if empty := [message for message in messages if "content" not in message and "tool_calls" not in message]:
        keys = ", ".join(empty[0])
        yield f'In {name}, {len(empty):,} of the messages have no "content". The first has the keys {keys:.80}.'


def plain_text(document: Document) -> str:
    """Return a text as it is, and a chat as the texts of its messages, for a model that has no chat template."""
    if isinstance(document, str):
        return document
    return "\n\n".join(text for message in document["conversation"] for text in _texts(message))


def template_arguments(chat: Json) -> Json:
    """Return a chat in the form that templates expect: each content as one string, tools and arguments as objects."""
    messages = [dict(message) for message in chat["conversation"]]
    for message in messages:
        texts = _texts(message)  # A tool's result may be a list that is not one of parts.
        if isinstance(message.get("content"), list | None) and (texts or message["role"] != "tool"):
            message["content"] = "\n".join(texts)
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [
                {**call, "function": _decoded(call["function"], "arguments")} if "function" in call else call
                for call in calls
            ]
    return _decoded({**chat, "conversation": messages}, "tools")


def _texts(message: Json) -> list[str]:
    """Return the texts of a message, without its images and the like."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return [text for text in texts if isinstance(text, str)]


def _decoded(fields: Json, key: str) -> Json:
    try:
        return {**fields, key: json.loads(fields[key] or "null")} if isinstance(fields.get(key), str) else fields
    except JSONDecodeError as error:
        raise TextError(f'"{key}" is a string that is not valid JSON: {error}') from None
