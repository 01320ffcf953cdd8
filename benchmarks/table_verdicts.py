"""Seeded items for the table's verifier rows. Each function makes one that deserves a reward of 1 if it `is_right`."""

import random

from table_inputs import Size, message, random_text


def math_item(rng: random.Random, size: Size, is_right: bool) -> dict:
    """Make a boxed whole number, fraction, root or polynomial. Only a whole number is spelled as its reference is."""
    a, b, error = rng.randint(2, 999), rng.randint(2, 999), 0 if is_right else 1
    reference, answer = rng.choice(
        [
            (f"{a * b}", f"{a * b + error}"),
            (rf"\frac{{{a}}}{{{a + b}}}", rf"\frac{{{3 * (a + error)}}}{{{3 * (a + b)}}}"),
            (rf"{a}\sqrt{{7}}", rf"\sqrt{{{7 * (a + error) ** 2}}}"),
            (f"x^2 + {a + b}x + {a * b}", f"(x + {a})(x + {b + error})"),
        ]
    )
    response = rf"{random_text(rng, size.response)}. The final answer is $\boxed{{{answer}}}$."
    return {"prompt": random_text(rng, size.prompt), "response": response, "reference": reference}


def code_item(rng: random.Random, size: Size, is_right: bool) -> dict:
    """Make a short function, and five asserts."""
    step = rng.randint(2, 99)
    program = f"def total(n):\n    return sum(range(0, n, {step})) + {0 if is_right else 1}"
    asserts = [f"assert total({n}) == {sum(range(0, n, step))}" for n in rng.sample(range(10_000), 5)]
    response = f"{random_text(rng, size.response)}\n```python\n{program}\n```"
    return {"prompt": random_text(rng, size.prompt), "response": response, "reference": {"asserts": asserts}}


def instructions_item(rng: random.Random, size: Size, is_right: bool) -> dict:
    """Make a response to three of IFEval's constraints."""
    constraints = {
        "keywords:existence": {"keywords": ["pear"]},
        "length_constraints:number_words": {"relation": "at least", "num_words": size.response // 2},
        "punctuation:no_comma": {},
    }
    reference = {"instruction_id_list": list(constraints), "kwargs": list(constraints.values())}
    response = f"{random_text(rng, size.response)} pear{'.' if is_right else ', then.'}"
    return {"prompt": random_text(rng, size.prompt), "response": response, "reference": reference}


def format_item(rng: random.Random, size: Size, is_right: bool) -> dict:
    response = f"<think>{random_text(rng, size.response)}</think><answer>7{'</answer>' if is_right else ''}"
    return {"prompt": random_text(rng, size.prompt), "response": response}


def reasoning_gym_item(rng: random.Random, size: Size, is_right: bool) -> dict:
    import reasoning_gym

    generator = rng.choice(["leg_counting", "gcd", "spell_backward"])
    entry = reasoning_gym.create_dataset(generator, size=1, seed=rng.randrange(2**31))[0]
    answer = entry["answer"] if is_right else f"1{entry['answer']}"  # spell_backward may accept trailing text
    response = f"{random_text(rng, size.response)} <answer>{answer}</answer>"
    metadata = {"metadata": entry["metadata"]}
    return {"prompt": entry["question"], "response": response, "reference": entry["answer"], "metadata": metadata}


def judge_item(rng: random.Random, size: Size, is_right: bool) -> dict:
    response = random_text(rng, size.response) + (" PLEASE" if is_right else "")
    return {"prompt": random_text(rng, size.prompt), "response": response}


def reward_model_item(rng: random.Random, size: Size, is_right: bool) -> dict:
    """Make a chat whose response varies in length by a quarter. A random model has no right answer."""
    length = size.response + rng.randint(-(size.response // 4), size.response // 4)
    return {"prompt": message("user", rng, size.prompt), "response": random_text(rng, length)}


ITEMS = {
    "math": math_item,
    "code": code_item,
    "instructions": instructions_item,
    "format": format_item,
    "reasoning_gym": reasoning_gym_item,
    "judge": judge_item,
    "reward_model": reward_model_item,
}
