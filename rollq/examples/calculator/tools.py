def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return int(a) * int(b)
