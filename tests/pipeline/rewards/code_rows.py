"""One problem, to add two numbers, in each layout that the `code` reward reads."""

import json

CASES = [(1, 2, 3), (5, 5, 10), (0, 0, 0), (-4, 1, -3)]
ASSERTS = [f"assert add({a}, {b}) == {total}" for a, b, total in CASES]
FUNCTION = "def add(a, b):\n    return a + b\n"
PROGRAM = "a, b = map(int, input().split())\nprint(a + b)\nprint('done')\n"
INPUTS = [f"{a} {b}\n" for a, b, _ in CASES]
OUTPUTS = [f"{total}\ndone\n" for _, _, total in CASES]


def humaneval(*lines, prompt='def add(a, b):\n    """Adds."""\n'):
    body = "".join(f"    {line}\n" for line in lines)
    return {"prompt": prompt, "entry_point": "add", "test": f"def check(candidate):\n{body}"}


def verl(inputs, outputs, fn_name=None):
    truth = json.dumps({"inputs": inputs, "outputs": outputs, "fn_name": fn_name})
    return {"prompt": "add", "reward_model": {"ground_truth": truth}}


HUMANEVAL = humaneval("assert True", *(line.replace("add", "candidate") for line in ASSERTS))
MBPP = {"text": "Write add.", "test_list": ASSERTS, "test_setup_code": ""}
VERL_CALLS = verl([f"{a}\n{b}" for a, b, _ in CASES], [str(case[2]) for case in CASES], "add")
VERL_PRINTS = verl(INPUTS, OUTPUTS)
OPEN_R1 = {
    "problem_statement": "Add.",
    "verification_info": {
        "language": "python",
        "test_cases": [
            {"input": stdin, "output": output, "type": "stdin_stdout", "fn_name": None}
            for stdin, output in zip(INPUTS, OUTPUTS, strict=True)
        ],
    },
}
