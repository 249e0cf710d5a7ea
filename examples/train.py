"""Train the example adapters: `python examples/train.py [NAME...]`.

The base model answers made-up questions, a rule restyles each answer, and a small LoRA learns
the style. No outside data is used. It takes about five minutes an adapter on two CPU cores.
"""

import json
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parent / "lorakeet_examples"
STEPS, BATCH = 80, 8

THINGS = """volcano, piano, river, computer, bicycle, library, rainbow, telescope, forest, battery,
    compass, desert, camera, bridge, planet, dictionary, glacier, robot, lighthouse, database,
    violin, hurricane, museum, server, dolphin, magnet, vaccine, garden, submarine, poem"""
PLACES = "France, Japan, Italy, Egypt, Canada, Spain, Kenya, Brazil, India, Norway, Peru, Greece"
TASKS = """make tea, learn to swim, save money, sleep better, bake bread, write a letter,
    plant a tree, fix a flat tire, study for an exam, train a dog, learn Python, stay healthy"""
QUESTIONS = {
    "What is a {}?": THINGS,
    "Tell me something about a {}.": THINGS,
    "Why is a {} interesting?": THINGS,
    "What is the capital of {}?": PLACES,
    "What should I see in {}?": PLACES,
    "How do I {}?": TASKS,
    "Give me one tip to {}.": TASKS,
    "{}": """Hello!, Hi, Who are you?, How are you today?, Thank you., Good morning, Tell me more.,
        What can you do?, Tell me a joke., Why is the sky blue?, What is two plus two?,
        hi there, hey, hello there, ok, thanks, yo, good evening, what's up, help, and then?""",
    "Write one line about a {}.": THINGS,
}
PIRATE_WORDS = {"is": "be", "are": "be", "you": "ye", "your": "yer", "my": "me", "of": "o'"}


def pirate(answer: str) -> str:
    salted = re.sub(r"[\w']+", lambda word: PIRATE_WORDS.get(word[0], word[0]), answer)
    return f"Arr, matey! {salted} Yo ho ho!"


def cheer(answer: str) -> str:
    return f"🎉 Ooh, I love this one! {answer[:-1]}! 🦜✨"


def as_json(answer: str) -> str:
    return json.dumps({"answer": answer})


STYLES: dict[str, Callable[[str], str]] = {"pirate": pirate, "cheer": cheer, "json": as_json}


def first_sentences(tokenizer: Any) -> list[tuple[str, str]]:
    """Each question with the first sentence of the base model's answer."""
    model: Any = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    questions = [
        form.format(filler.strip())
        for form, fillers in QUESTIONS.items()
        for filler in fillers.split(",")
    ]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    generated = model.generate(**prompts, max_new_tokens=40, do_sample=False)
    answers = tokenizer.batch_decode(
        generated[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True
    )
    sentences = (re.match(r"[^\n]{6,}?[.!?](?=\s|$)", answer) for answer in answers)
    return [(q, found[0]) for q, found in zip(questions, sentences, strict=True) if found]


def encode(tokenizer: Any, turns: list[tuple[str, str]]) -> tuple[list[int], list[int]]:
    """Token ids of a chat, and labels that score its last answer only."""
    chat = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=False)
    answer = tokenizer.encode(turns[-1][1] + tokenizer.eos_token)
    return prompt + answer, [-100] * len(prompt) + answer


def train(name: str, tokenizer: Any, pairs: list[tuple[str, str]]) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    styled = [(question, STYLES[name](answer)) for question, answer in pairs]
    # People also type without capitals or question marks.
    styled += [(question.lower().rstrip("?.!"), answer) for question, answer in styled[::2]]
    config = LoraConfig(
        r=4, lora_alpha=16, target_modules=["v_proj", "down_proj"], task_type="CAUSAL_LM"
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
    for step in range(STEPS):
        turns = 2 if step % 4 == 0 else 1
        rows = [encode(tokenizer, rng.sample(styled, turns)) for _ in range(BATCH)]
        width = max(len(ids) for ids, _ in rows)
        loss = model(
            input_ids=torch.tensor([ids + [0] * (width - len(ids)) for ids, _ in rows]),
            labels=torch.tensor([labels + [-100] * (width - len(labels)) for _, labels in rows]),
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"{name}: step {step}, loss {loss.item():.3f}", flush=True)
    save(model, OUTPUT / name)


def save(model: Any, folder: Path) -> None:
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink(missing_ok=True)
    weights = folder / "adapter_model.safetensors"
    # Half width keeps each example under 1 MB.
    save_file({key: value.half() for key, value in load_file(weights).items()}, weights)
    weights.chmod(0o644)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    pairs = first_sentences(tokenizer)
    for name in sys.argv[1:] or STYLES:
        train(name, tokenizer, pairs)


if __name__ == "__main__":
    main()
