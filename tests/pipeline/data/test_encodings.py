"""A seeded corpus of files in many languages and encodings: each is read right, or refused."""

import gzip
import random

import pytest

from rollq.pipeline.data.readers.text_file import CHARACTERS_PER_READ
from rollq.schemas.errors import InputError
from tests.pipeline.data.reading import Read

WESTERN = [
    "café",
    "5 €?",
    "Où est passé l'été dernier, à Noël ?",
    "Wie groß ist die Fläche? Größer als 3 m².",
    "¿Cuántos años tenía el niño?",
    "A informação não está à mão.",
    "Hur många äpplen får Åsa?",
    "Hyvää päivää",
    "“Quoted” — and ½ of £3…",
]
# With the encoding that each language had before Unicode.
OTHERS = [
    ("Сколько будет дважды два?", "cp1251"),
    ("Скільки яблук залишилось?", "koi8-u"),
    ("Πόσα μήλα έμειναν;", "cp1253"),
    ("כמה תפוחים נשארו?", "cp1255"),
    ("كم تفاحة بقيت؟", "cp1256"),
    ("เหลือแอปเปิ้ลกี่ลูก", "cp874"),
    ("还剩下多少个苹果", "gbk"),
    ("還剩下多少個蘋果", "big5"),
    ("りんごはいくつ残っていますか", "shift_jis"),
    ("사과가 몇 개 남았습니까?", "euc-kr"),
]
ANY_LANGUAGE = [*WESTERN, *(text for text, _ in OTHERS), "2 + 2 🙂"]
UNICODE_FORMS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
BOM = "\ufeff"


def corpus(texts):
    """Yields the prompts of each file: each text alone, and then random mixes of them."""
    chance = random.Random(0)
    for text in texts:
        yield [text]
    for length in (2, 10, 300):
        yield chance.choices([*texts, "What is 1 + 1?"], k=length)


def read(folder, content, **data):
    return Read(folder, {"a.txt": content}, [{"type": "length"}], **data)


@pytest.mark.parametrize("form", UNICODE_FORMS)
def test_a_byte_order_mark_decides_whatever_the_job_says(tmp_path, form):
    for prompts in corpus(ANY_LANGUAGE):
        content = (BOM + "\n".join(prompts)).encode(form)
        assert read(tmp_path, content, encoding="cp1251").prompts == prompts


@pytest.mark.parametrize("form", UNICODE_FORMS)
def test_unicode_needs_no_mark_if_it_starts_with_ascii(tmp_path, form):
    for prompts in corpus(ANY_LANGUAGE):
        prompts = [f"Q: {prompt}" for prompt in prompts]
        found = read(tmp_path, "\n".join(prompts).encode(form))
        assert (found.prompts, found.notes) == (prompts, {})


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_windows_1252_is_read_with_a_note_however_short_it_is(tmp_path, pack):
    for prompts in corpus(WESTERN):
        found = read(tmp_path, pack("\n".join(prompts).encode("cp1252")))
        assert (found.prompts, list(found.notes)) == (prompts, ["encoding"])


def test_utf_8_with_one_broken_byte_is_refused_with_its_line(tmp_path):
    for prompts in corpus(ANY_LANGUAGE):
        content = "\n".join(prompts).encode()
        with pytest.raises(InputError, match=f"line {len(prompts) + 1}: this is not UTF-8"):
            read(tmp_path, content + b"\ncaf\xe9")
        with pytest.raises(InputError, match="line 1: this is not UTF-8"):
            read(tmp_path, b"caf\xe9\n" + content)


@pytest.mark.parametrize(("text", "encoding"), OTHERS, ids=[encoding for _, encoding in OTHERS])
def test_other_encodings_are_refused_unless_the_job_names_them(tmp_path, text, encoding):
    for prompts in ([text], [text] * 100):
        content = "\n".join(prompts).encode(encoding)
        with pytest.raises(InputError, match=r"line 1: this is not UTF-8.*data\.encoding"):
            read(tmp_path, content)
        assert read(tmp_path, content, encoding=encoding).prompts == prompts


def test_the_last_bytes_of_a_large_file_count(tmp_path):
    start = (b"a" * CHARACTERS_PER_READ + b"\n") * 3
    for encoding in ("utf-8", "cp1252"):
        assert read(tmp_path, start + "café".encode(encoding)).prompts[-1] == "café"
    with pytest.raises(InputError, match="line 4: this is not UTF-8"):
        read(tmp_path, start + "Сколько".encode("cp1251"))
    with pytest.raises(InputError, match="line 1: this is not UTF-8"):
        read(tmp_path, b"caf\xe9" + start + "café".encode())
