"""Seeded inputs. Each call of a case draws new ones, so no cache helps unless the case says so."""

import json
import random

# These are Cyrillic, kana, common Chinese characters and emoji.
_SCRIPTS = (range(0x430, 0x450), range(0x3041, 0x3097), range(0x4E00, 0x5A00))
_SCRIPTS += (range(0x1F600, 0x1F640),)
_GAPS = [" "] * 20 + [", ", ", ", ". ", ".\n", '" ']
_TYPES = ("string", "integer", "boolean", "number")


class Inputs(random.Random):
    def __init__(self, seed, vocabulary):
        super().__init__(seed)
        self._vocabulary = vocabulary

    def words(self, count):
        return self.choices(self._vocabulary, k=count)

    def names(self, count):
        """Return distinct identifiers, in sorted order."""
        return sorted(f"{word}_{number}_x" for number, word in enumerate(self.words(count)))

    def prose(self, tokens):
        """Return about this many of a real tokenizer's tokens."""
        words = self.words(max(tokens * 4 // 5, 1))
        return "".join(map(str.__add__, words, self.choices(_GAPS, k=len(words)))).strip()

    def foreign(self, characters):
        words = (self.choices(self.choice(_SCRIPTS), k=4) for _ in range(characters // 5 + 1))
        return " ".join("".join(map(chr, word)) for word in words)

    def code(self, lines):
        """Return source code, which is full of what a string must escape."""
        shape = """\t{}["{}"] = split('\\{}')\n"""
        return "".join(shape.format(*self.words(3)) for _ in range(lines)).strip()

    def ids(self, count, below=49_000):
        return self.choices(range(20, below), k=count)

    def distinct_ids(self, count, below=49_000):
        return self.sample(range(20, below), count)

    def ask(self, tokens=20):
        return [{"role": "user", "content": self.prose(tokens)}]

    def turns(self, count, text=None):
        """Return about `count` messages, the last of which is the user's."""
        roles = ["user", "assistant"] * (count // 2) + ["user"]
        return [{"role": role, "content": (text or self.prose)(50)} for role in roles]

    def tool_turns(self, count, tools):
        """Return an agent's history, with `count` calls and their results."""
        messages = self.ask()
        for number in range(count):
            name = self.choice(tools)["name"]
            function = {"name": name, "arguments": json.dumps({"text": self.prose(20)})}
            call = {"id": f"call_{number}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": self.prose(60)})
        return messages

    def schema(self, properties, references=False):
        """Return an object's schema. As pydantic's do, it may keep nested objects in `$defs`."""
        names = self.names(properties)
        if references:
            fields = {name: {"$ref": f"#/$defs/{name}"} for name in names}
            return _object(fields) | {"$defs": {name: self.schema(2) for name in names}}
        return _object(
            {name: {"type": self.choice(_TYPES), "description": self.prose(8)} for name in names}
        )

    def tools(self, count, properties=4, references=False):
        return [
            {
                "name": name,
                "description": self.prose(20),
                "parameters": self.schema(properties, references),
            }
            for name in self.names(count)
        ]

    def records(self, count):
        return [{"id": self.randrange(10**4), "tag": word} for word in self.words(count)]

    def trace(self, requests, blocks=8):
        """Return lines in Mooncake's format, of chats that share their first blocks."""
        lines = []
        for number in range(requests):
            chat = self.randrange(requests // 4 + 1) * blocks * 2
            ids = list(range(chat, chat + self.randint(blocks // 2 + 1, blocks * 3 // 2 + 1)))
            line = {"timestamp": number * 200, "input_length": len(ids) * 512 - 100}
            lines.append(json.dumps(line | {"output_length": self.randint(1, 40), "hash_ids": ids}))
        return "\n".join(lines)


def _object(properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}
