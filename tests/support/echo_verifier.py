import time


def echo(response, reference, scale=1):
    """Pays the number that the response is, after `reference` seconds."""
    time.sleep(reference or 0)
    return float(response) * scale, f"read {response}"
