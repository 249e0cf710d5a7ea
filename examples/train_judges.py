"""Train the example judges: `python examples/train_judges.py [NAME...]`.

A judge is an activated LoRA adapter that answers a support ticket with one word. It comes on at
the header of the assistant's turn, so the ticket's KV is the base model's. That is computed once
here too, for every judge and step. The tickets are put together from the sentences below, and
accuracy is measured on tickets whose sentences were all kept out of training.
"""

import random
import sys
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from train import BASE, OUTPUT, save

INVOCATION = "<|im_start|>assistant\n"
TRAINING_TICKETS = 192
HELD_OUT_TICKETS = 96
HELD_OUT_SENTENCES = 3
STEPS = 60
BATCH = 12

# Each judge's answers, with the sentences that call for each. The last ones are held out.
SENTENCES = {
    "topic": {
        "billing": """I was charged twice. | My invoice is wrong. | I want a refund. | My card was
            declined. | Why did the price go up? | There is an extra fee on my bill. | The payment
            did not go through. | You took too much money. | I need a receipt. | The discount is
            missing from my invoice. | I paid more than I should. | Stop charging my card.""",
        "shipping": """My parcel has not arrived. | The box came damaged. | Where is my delivery? |
            The courier left it next door. | The tracking page shows nothing. | It was sent to the
            wrong address. | My order is stuck in transit. | Has it shipped yet? | The package is
            lost. | The driver never came. | My shipment is held at customs. | Only one of two
            parcels was delivered.""",
        "login": """I forgot my password. | My account is locked. | I cannot sign in. | The reset
            link does not work. | It says my username is unknown. | I keep getting logged out. | The
            verification code is rejected. | I lost access to my profile. | The login page rejects
            me. | My new password is not accepted. | I am locked out of the app. | Signing in gives
            an error.""",
    },
    "mood": {
        "angry": """This is outrageous! | I am furious. | Your service is terrible. | What a
            disgrace. | I am sick of this. | You people are useless. | This is unacceptable. | Worst
            company ever. | I hate dealing with you. | I am fed up with you. | This is a horrible
            mess! | I am really annoyed.""",
        "friendly": """Thanks so much! | I love your shop. | Have a lovely day. | You are always
            so helpful. | I appreciate your help. | Kind regards. | Your team is great. | Hope you
            are well! | I am a happy customer. | Many thanks for your time. | You have been
            wonderful. | Best wishes to you all!""",
    },
    "urgency": {
        "urgent": """I need this fixed today. | Answer right now. | It cannot wait. | This is an
            emergency. | I need help immediately. | My deadline is in an hour. | Please hurry. | It
            is urgent. | Sort it out as soon as possible. | I need an answer at once. | Time is
            running out. | Please act quickly.""",
        "routine": """There is no rush. | Next week is fine. | Take your time. | It can wait. |
            Reply whenever you can. | It is not urgent. | Any time this month will do. | This is low
            priority. | I am in no hurry. | Get to it when it suits you. | Later is okay. | I do not
            mind waiting.""",
    },
}


@dataclass
class Ticket:
    answers: dict[str, str]
    kv: torch.Tensor
    """The base model's, up to the invocation: [layer, keys or values, head, token, width]."""


def make_tickets(model: Any, tokenizer: Any, count: int, choice: slice) -> list[Ticket]:
    rng = random.Random(0)
    answers = [{name: rng.choice([*of]) for name, of in SENTENCES.items()} for _ in range(count)]
    chats = []
    for each in answers:
        parts = [rng.choice(SENTENCES[name][each[name]].split("|")[choice]) for name in each]
        rng.shuffle(parts)
        chats.append([{"role": "user", "content": " ".join(" ".join(parts).split())}])
    tickets = []
    for start in range(0, count, BATCH):
        batch = tokenizer.apply_chat_template(
            chats[start : start + BATCH], padding=True, return_tensors="pt", return_dict=True
        )
        with torch.no_grad():
            layers = model.model(**batch).past_key_values.layers
        kv = torch.stack([torch.stack([layer.keys, layer.values]) for layer in layers])
        for row, length in enumerate(batch["attention_mask"].sum(1)):
            tickets.append(Ticket(answers[start + row], kv[:, :, row, :, :length]))
    return tickets


def reply_logits(
    model: Any, tickets: list[Ticket], invocation: list[int], replies: list[list[int]]
) -> torch.Tensor:
    """Return the logits from which each token of each ticket's reply is chosen."""
    lengths = torch.tensor([ticket.kv.shape[-2] for ticket in tickets])
    longest = int(lengths.max())
    padded = [torch.nn.functional.pad(t.kv, (0, 0, longest - t.kv.shape[-2], 0)) for t in tickets]
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(torch.stack(padded, dim=2)):
        cache.update(keys, values, layer)
    tokens = torch.tensor([invocation + reply[:-1] for reply in replies])
    width = tokens.shape[1]
    logits: torch.Tensor = model(
        input_ids=tokens,
        past_key_values=cache,
        attention_mask=torch.arange(longest + width) >= longest - lengths[:, None],
        position_ids=lengths[:, None] + torch.arange(width),
        logits_to_keep=len(replies[0]),
    ).logits
    return logits


def train(name: str, tokenizer: Any, training: list[Ticket], held_out: list[Ticket]) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    invocation = tokenizer.encode(INVOCATION)
    spelled = {answer: tokenizer.encode(answer) for answer in SENTENCES[name]}
    width = max(map(len, spelled.values())) + 1
    ends = [tokenizer.eos_token_id] * width
    config = LoraConfig(
        r=4,
        lora_alpha=16,
        target_modules=["q_proj", "o_proj"],
        layers_to_transform=list(range(10, 30)),
        alora_invocation_tokens=invocation,
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)

    def run(tickets: list[Ticket]) -> tuple[torch.Tensor, torch.Tensor]:
        replies = [(spelled[ticket.answers[name]] + ends)[:width] for ticket in tickets]
        return reply_logits(model, tickets, invocation, replies), torch.tensor(replies)

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
    for step in range(STEPS):
        logits, wanted = run(rng.sample(training, BATCH))
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"{name}: step {step}, loss {loss.item():.3f}", flush=True)

    right = 0
    with torch.no_grad():
        for start in range(0, len(held_out), BATCH):
            logits, wanted = run(held_out[start : start + BATCH])
            right += int((logits.argmax(-1) == wanted).all(1).sum())
    print(f"{name}: right on {right} of {len(held_out)} held-out tickets", flush=True)
    save(model, OUTPUT / name)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    training = make_tickets(model, tokenizer, TRAINING_TICKETS, slice(-HELD_OUT_SENTENCES))
    held_out = make_tickets(model, tokenizer, HELD_OUT_TICKETS, slice(-HELD_OUT_SENTENCES, None))
    for name in sys.argv[1:] or SENTENCES:
        train(name, tokenizer, training, held_out)


if __name__ == "__main__":
    main()
