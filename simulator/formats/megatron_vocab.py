"""The vocabulary of a Megatron run, which its flags often leave to the tokenizer."""

import re

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.megatron_flags import VOCAB_MULTIPLE, Flags

_BY_KIND = {
    "GPT2BPETokenizer": 50_257,
    "BertWordPieceLowerCase": 30_522,
    "BertWordPieceCase": 28_996,
    "Llama2Tokenizer": 32_000,
    "Llama3Tokenizer": 128_256,
    "MistralTokenizer": 32_000,
    "TikTokenizer": 131_072,
}
# A tokenizer's file or repository is usually named after its model. The first match counts.
_BY_NAME = {
    r"llama\W?4": 202_048,
    r"llama\W?3": 128_256,
    r"deepseek\W?v2": 102_400,
    r"deepseek": 129_280,
    r"qwen": 151_936,
    r"llama|mi[sx]tral": 32_000,
    r"nemotron|256k": 256_000,
    r"gpt\W?2": 50_257,
}
_USUAL_VOCAB = 131_072


def read_vocab(flags: Flags, tp: int, options: ImportOptions) -> int:
    if options.vocab_size:
        flags.asked |= {"--padded-vocab-size", "--vocab-size"}
    elif padded := flags.count("--padded-vocab-size"):
        return padded
    vocab = options.vocab_size or flags.count("--vocab-size") or _of_tokenizer(flags, options)
    multiple = flags.count("--make-vocab-size-divisible-by")
    step = tp * (multiple or VOCAB_MULTIPLE)
    padded = -(-vocab // step) * step
    unpadded = flags.has("--no-pad-vocab-size", "--disable-pad-vocab-size")
    if unpadded or padded < vocab + tp:  # No more than Pipeloom pads by itself.
        return vocab
    if multiple is None:
        flags.notes.append(f"The vocabulary is priced at {vocab:,}; Megatron pads to {padded:,}.")
    return padded if multiple else vocab


def _of_tokenizer(flags: Flags, options: ImportOptions) -> int:
    implied = "GPT2BPETokenizer" if "--merge-file" in flags.values else ""
    kind = flags.peek("--tokenizer-type") or implied
    if vocab := _BY_KIND.get(kind):
        flags.notes.append(f"There is no --vocab-size, so it is taken as {kind}'s {vocab:,}.")
        return vocab
    name = flags.peek("--tokenizer-model")[-200:].lower().replace("_", "-")
    named = next((size for pattern, size in _BY_NAME.items() if re.search(pattern, name)), None)
    if not options.approximate:
        raise InputError(
            "the flags leave the vocabulary to the tokenizer. Give its size to this command or in "
            f"the file, as in --vocab-size {named or _USUAL_VOCAB}, or add --approximate for a "
            "guess."
            + (f" Pipeloom also cannot price {'; '.join(flags.unpriced)}." * bool(flags.unpriced))
        )
    source = "from the tokenizer's name" if named else "for lack of any sign"
    flags.notes.append(
        f"The vocabulary is guessed at {named or _USUAL_VOCAB:,}, {source}. Set it by --vocab-size."
    )
    return named or _USUAL_VOCAB
