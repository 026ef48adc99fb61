"""A tiny chat model in a folder, conversations for it, and what `transformers` makes of them."""

import json

import tokenizers
import torch

PLAIN = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments.x }}"
    "{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_WORDS = ["red", "green", "Größe", "blue", "one", "two", "three"]


def conversation(number):
    """They have up to three exchanges, and some a system message."""
    messages = [{"role": "system", "content": "Be brief."}] * (number % 3 == 0)
    for turn in range(1 + number % 5 // 2):
        asked, told = _WORDS[(number + turn) % 7], _WORDS[number % 4 : 4 + number % 3]
        messages += [
            {"role": "user", "content": f"{asked} {number}?"},
            {"role": "assistant", "content": " ".join(told)},
        ]
    return messages


def write_lines(path, records):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))
    return path


def write_chats(path, numbers):
    return write_lines(path, ({"messages": conversation(number)} for number in numbers))


def save_chat_model(folder, template=PLAIN):
    import transformers

    tokenizer = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    text = " ".join([*_WORDS, "\nuser\nassistant\nsystem\nBe brief."])
    special = ["<|start|>", "<|end|>"]
    tokenizer.train_from_iterator([text] * 2, 331, show_progress=False, special_tokens=special)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()),
        eos_token="<|end|>",
        chat_template=template,
    )
    wrapped.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=331,
        num_hidden_layers=2,
        hidden_size=16,
        intermediate_size=24,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def labelled(tokenizer, messages):
    """Return a conversation's ids and labels, by the lengths of its tokenized beginnings."""

    def ids(count, **options):
        return tokenizer.apply_chat_template(messages[:count], return_dict=False, **options)

    tokens = ids(len(messages))
    labels = [-100] * len(tokens)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            turn = slice(len(ids(index, add_generation_prompt=True)), len(ids(index + 1)))
            labels[turn] = tokens[turn]
    return tokens, labels


def mean_loss(model, samples):
    """Return `transformers`' own loss over all labelled tokens, a sample at a time."""
    counts = [sum(label != -100 for label in labels[1:]) for _, labels in samples]
    losses = (
        model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss * count
        for (tokens, labels), count in zip(samples, counts)
    )
    return sum(losses) / sum(counts)
