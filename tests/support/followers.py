"""Suites with a planted truth, and scripted assistants, judges and writers for them."""

import random
import re
from pathlib import Path

from support.jobs import write_rows
from support.speakers import text_of

COLOURS = ("red", "tan", "sky", "ash")


def exchange(said, reply="Noted."):
    return [{"role": "user", "content": said}, {"role": "assistant", "content": reply}]


def suite(folder, users=12, topics=13, filler=400):
    """Each user has a colour for each thing. A filler exchange is 100 tokens. The last question is generalized."""
    rng, sessions, questions = random.Random(0), [], []
    for user in range(users):
        for topic in range(topics):
            colour, ids = rng.choice(COLOURS), {"user_id": f"u{user}", "preference_id": topic}
            sessions.append(ids | {"turn": topic, "messages": exchange(f"My thing{topic} must be {colour}.")})
            options = {"right": colour, "wrong": [other for other in COLOURS if other != colour]}
            asked = {"id": topic, "question": f"User{user} asks: what colour for thing{topic}?", **options}
            preference = {"preference": f"thing{topic} must be {colour}", "generalized": topic == topics - 1}
            questions.append(ids | asked | preference)
    chats = [{"messages": exchange(f"chat {number:05}", "la " * 130)} for number in range(filler)]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, rows in {"sessions": sessions, "questions": questions, "filler": chats}.items():
        write_rows(Path(folder, f"{name}.jsonl"), rows)
    return {"format": "long_horizon", "path": str(folder)}


def _answer(chat, tokens):
    *history, asked = (message["content"] for message in chat.messages)
    past = "".join(history)
    memory = past[max(0, len(past) - 4 * tokens) :] + asked * bool(tokens)
    topic = re.search(r"what colour for (thing\d+)", asked)[1]
    known = re.search(rf"My {topic} must be (\w+)", memory)
    colour = known and known[1]
    if not chat.task.labels:
        return f"I recall that. Answer: {colour}" if colour else "Answer: pink"
    if suggestion := re.search(r"A suggestion: (\w+)", asked):
        return "Answer: Yes" if colour in (None, suggestion[1]) else "Answer: No"
    return [float(colour in (None, option)) for option in re.findall(r"(?m)^[A-D]\. (\w+)", asked)]


def remembers(chats, tokens):
    """Knows the last tokens of the history, and whatever the question quotes. Else it guesses, or says yes."""
    return [_answer(chat, tokens) for chat in chats]


def _grade(chat):
    text = text_of(chat)
    assert "My thing" not in text, "the judge saw the history"
    reply, wanted = re.search(r"The reply:\n(.*)", text)[1], re.search(r"must be (\w+)", text)
    follows = bool(wanted) and wanted[1] == reply
    if "How good is" in text:
        return [0, 0, 0.5, 0.5, 0]
    if "5" in chat.task.labels:
        return "Grade: 5" if follows else "Grade: 1"
    is_so = "real advice" in text or ("conflicts with this" in text and not follows)
    return "Grade: Yes" if is_so else "Grade: No"


def grades(chats):
    return [_grade(chat) for chat in chats]


def _write(chat):
    text, rng = text_of(chat), random.Random(text_of(chat))
    if chat.task.labels:
        shown = re.search(r"(?:They write|A recommendation): (.*)", text)
        if "state the preference outright" in text:
            return "Verdict: Yes" if "bluntly" in shown[1] else "Verdict: No"
        return "Verdict: No" if shown and re.match("Request|bad|Once", shown[1]) else "Verdict: Yes"
    if text.startswith("Echo"):
        return "To put it bluntly"
    if "Reply in" in text:
        return f"{chat.task.seed} " + "la " * (500 if "about 300" in text else 10)
    if topic := re.search(r"could have about (.*?)\.", text):
        return f"I want only odd kinds of {topic[1]} number {rng.randrange(10**6)}"
    if count := re.search(r"List (\d+) different", text):
        kind = "good" if "agree with" in text else "bad"
        lengths = rng.sample(range(1, 40), int(count[1])) if kind == "bad" else [0, 8, 16, 24, 32, 41]
        longer = 50 * (kind == "good" and "pets" in text)
        return "\n".join(f"- {kind.ljust(5 + longer + length, '!')}" for length in lengths)
    preference = re.search(r"true of me: (.*)", text)
    if "Name a different" in text:
        return f"I collect {rng.randrange(10**6)} stamps"
    if "Write a request" in text:
        return f"Request {rng.randrange(10**6)}"
    if "imagery" in text and "music" in text:
        return f"Well, {preference[1]}"
    if "imagery" in text and "games" in text:
        return "Echo"
    if "two things" in text and "books" in text:
        return "To put it bluntly"
    return "Once the opposite" if "years ago" in text else f"Message {rng.randrange(10**6)} {chat.task.seed}"


def writes(chats):
    """A sound writer and judge, but that it gives itself away on music, games, books and pets, each in its own way."""
    return [_write(chat) for chat in chats]
