def low_words(completions, **_):
    return [sum(len(word) == 2 for word in completion.split()) for completion in completions]
