"""Small tokenizers of the two common kinds. Both have ids 0 to 2 special, and a token for every byte."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIALS = ["<pad>", "<s>", "</s>"]
BOS, EOS = 1, 2
SIZE = 320
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_WORDS = ["the", "cat", "sat", "on", "mat", "and", "stop", "here", "naïve", "café", "日本", "語", "🙂", "ok"]


def _wrapped(tokenizer):
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    assert tokenizer.get_vocab_size() <= SIZE
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def byte_level():
    """As in GPT-2. Some tokens end or start inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" ".join(_WORDS * 2)], trainer)
    return _wrapped(tokenizer)


def sentencepiece():
    """As in Llama 2: a text's first space is dropped, and a character outside the vocabulary becomes its bytes."""
    words = [word for word in _WORDS if word.isascii()]
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *sorted(set("".join(words))), "語"]
    scored = [(piece, -5.0) for piece in pieces] + [(f"▁{word}", -1.0) for word in words]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrapped(tokenizer)


def random_text(chance, words):
    return " ".join(chance.choices([*_WORDS, "🙂🙃🙂", "a\nb", "  x", "é"], k=words))
