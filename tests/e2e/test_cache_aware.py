"""The default policy, judged by the engines' own count of cached tokens."""

from harness import RANK_HEADER
from llama import chat, user

TOPICS = [
    "Signals keep trains apart, and points lead each wagon to its siding. ",
    "Bread needs flour, water, salt, a warm kitchen and plenty of time. ",
]


def cached_tokens(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def test_later_turns_land_where_their_prefix_is_cached(client, engines):
    conversations = [[user(topic * 20 + "Sum that up.")] for topic in TOPICS]
    answers = []
    # Opened on different engines, so that no constant choice can pass.
    for rank, messages in enumerate(conversations):
        worker, answer = chat(client, messages, extra_headers={RANK_HEADER: str(rank)})
        assert worker == engines[rank].url
        assert cached_tokens(answer) < answer.usage.prompt_tokens / 4
        answers.append(answer)

    # Nor can taking turns, in this order.
    for rank in [1, 1, 0, 0]:
        messages, previous = conversations[rank], answers[rank]
        said = previous.choices[0].message.content
        messages += [{"role": "assistant", "content": said}, user("Go on.")]

        worker, answers[rank] = chat(client, messages)

        assert worker == engines[rank].url
        assert cached_tokens(answers[rank]) >= previous.usage.prompt_tokens
