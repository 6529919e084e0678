"""What the speculation benchmark asks for: edits to source files, and prose."""

from typing import Any

Body = dict[str, Any]

LEDGER = '''import csv
from dataclasses import dataclass
from datetime import date
from decimal import Decimal


@dataclass
class Entry:
    day: date
    payee: str
    amt: Decimal


def read_entries(path):
    """Reads a statement that has the columns day, payee and amount."""
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            yield Entry(date.fromisoformat(row["day"]), row["payee"].strip(), Decimal(row["amount"]))


def monthly_totals(entries):
    totals = {}
    for entry in entries:
        month = entry.day.strftime("%Y-%m")
        totals[month] = totals.get(month, Decimal(0)) + entry.amt
    return dict(sorted(totals.items()))


def largest(entries, count=5):
    return sorted(entries, key=lambda entry: abs(entry.amt), reverse=True)[:count]
'''
DOWNLOAD = """async function download(url, destination) {
  let lastError = null;
  for (let attempt = 1; attempt <= 3; attempt++) {
    try {
      const response = await fetch(url, { redirect: "follow" });
      if (!response.ok) {
        throw new Error(`The server answered ${response.status} for ${url}`);
      }
      const bytes = Buffer.from(await response.arrayBuffer());
      await fs.promises.mkdir(path.dirname(destination), { recursive: true });
      await fs.promises.writeFile(destination, bytes);
      return bytes.length;
    } catch (error) {
      lastError = error;
      console.warn(`Attempt ${attempt} failed: ${error.message}`);
      await new Promise((resolve) => setTimeout(resolve, 500 * attempt));
    }
  }
  throw lastError;
}
"""
REPLACE_TOOL = {
    "type": "function",
    "function": {
        "name": "replace",
        "description": "Replaces a passage of a file.",
        "parameters": {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "old_text": {"type": "string", "description": "The whole function, exactly as it is now."},
                "new_text": {"type": "string", "description": "The whole function, with the change."},
            },
            "required": ["path", "old_text", "new_text"],
        },
    },
}
QUESTIONS = (
    "Explain why the sea is salty and lakes mostly are not.",
    "Write a short story about a lighthouse keeper's last night on duty.",
    "What should someone think about before taking in an old dog?",
    "Describe how bread rises, for a curious child.",
    "Compare travelling by night train with flying.",
    "Write a letter that thanks a neighbour for watering the garden.",
    "Why did cities grow up along rivers?",
    "Argue that everyone should learn to cook.",
)


def _asking(text: str, **options: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], **options}


def _edit(language: str, source: str, change: str, **options: Any) -> Body:
    return _asking(f"```{language}\n{source}```\n\n{change}", temperature=0, max_tokens=480, **options)


EDITS = {
    "rename": _edit("python", LEDGER, "Rename the field `amt` to `amount`. Answer with the whole file."),
    "new argument": _edit(
        "javascript", DOWNLOAD, "Add an argument `attempts` in place of the fixed 3. Answer with the code."
    ),
    "tool call": _edit(
        "javascript",
        DOWNLOAD,
        "That is download.js. Use the replace tool on the whole function, to make it wait 2000 for 500.",
        tools=[REPLACE_TOOL],
        tool_choice="required",
    ),
}
# Sampled, since a small model that is greedy falls into loops, and lookup would be flattered by them.
# Their lengths are set, because the rate of several users depends on which of them finish first. They differ,
# as real answers' do: a slot that ends early parts its neighbours into two passes, with or without drafts.
LENGTHS = (288, 192, 352, 224, 160, 320, 256, 256)
PROSE = tuple(
    _asking(text, temperature=0.7, seed=1, max_tokens=length, ignore_eos=True)
    for text, length in zip(QUESTIONS, LENGTHS, strict=True)
)
