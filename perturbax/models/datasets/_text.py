"""The text collections, 20 Newsgroups and Reuters-21578, and their words."""

import collections
import fnmatch
import html
import re
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from perturbax.errors import InputError
from perturbax.models.datasets._files import PathLike, find, matches, read_bytes


def read_newsgroups(where: PathLike) -> list[str]:
    """Read 20 Newsgroups: `20news-bydate.tar.gz`, or the two folders that it unpacks to.

    Args:
        where: The archive, or the folder that holds it or its two folders.

    Returns:
        Every post without its header, in order of path.
    """
    source = "Get it from http://qwone.com/~jason/20Newsgroups/."
    where = Path(where).expanduser()
    pattern = "20news-bydate-*/*/[0-9]*"
    posts = [path.read_bytes() for path in sorted(where.glob(pattern))]
    posts = posts or _read_archive(find(where, ["20news-bydate.tar"], source), pattern, source)
    return [re.split(r"\r?\n\r?\n", post.decode("latin-1"), maxsplit=1)[-1] for post in posts]


def read_reuters(where: PathLike) -> list[str]:
    """Read Reuters-21578: the files `reut2-*.sgm`, or `reuters21578.tar.gz`, which holds them.

    Args:
        where: The archive, one `.sgm` file, or the folder that holds either.

    Returns:
        The body of every article that has one, in order.
    """
    source = "Get it from http://www.daviddlewis.com/resources/testcollections/reuters21578/."
    where = Path(where).expanduser()
    pattern = "reut2-*.sgm"
    paths = matches(where, pattern) or [find(where, ["reuters21578.tar"], source)]
    if {".tar", ".tgz"} & set(paths[0].suffixes):
        files = [(paths[0], data) for data in _read_archive(paths[0], pattern, source)]
    else:
        files = [(path, read_bytes(path)) for path in paths]
    bodies = []
    for path, data in files:
        text = data.decode("latin-1")
        if not re.search(r"</REUTERS>\s*\Z", text, re.IGNORECASE):
            raise InputError(f"{path} is cut short or is not Reuters SGML in Latin-1. {source}")
        bodies += re.findall(r"<BODY>(.*?)</BODY>", text, re.DOTALL | re.IGNORECASE)
    return [html.unescape(body) for body in bodies]


def tokenize(
    texts: Sequence[str], *, min_texts: int = 5, max_share: float = 0.15, max_length: int = 256
) -> tuple[list[np.ndarray], list[str]]:
    """Turn texts into word numbers. A word is three or more letters from a to z, in any case.

    Args:
        texts: The texts, as strings.
        min_texts: Leave out words that occur in fewer texts than this.
        max_share: Leave out words that occur in a greater share of the texts, such as "the".
        max_length: Keep this many of each text's remaining words.

    Returns:
        An `int32` array for each text that has words left, and the sorted vocabulary.
    """
    split = [re.findall(r"[a-z]{3,}", text.lower()) for text in texts]
    counts = collections.Counter(word for words in split for word in set(words))
    vocabulary = sorted(w for w, n in counts.items() if min_texts <= n <= max_share * len(texts))
    if not vocabulary:
        raise InputError(
            f"No word occurs in at least {min_texts} and at most {max_share:.0%} of these "
            f"{len(texts)} texts. Give more texts."
        )
    number = {word: i for i, word in enumerate(vocabulary)}
    documents = ([number[w] for w in words if w in number][:max_length] for words in split)
    return [np.array(words, np.int32) for words in documents if words], vocabulary


def _read_archive(path: Path, pattern: str, source: str) -> list[bytes]:
    """The members whose paths end in `pattern`, sorted by path. Nothing is unpacked to disk."""
    members = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                tail = "/".join(name.parts[-1 - pattern.count("/") :])
                if member.isfile() and fnmatch.fnmatchcase(tail, pattern):
                    members[name.parts] = archive.extractfile(member).read()  # pyright: ignore[reportOptionalMemberAccess]
    except (tarfile.TarError, EOFError, zlib.error, OSError):
        raise InputError(f"{path} is not a whole tar archive. {source}") from None
    if not members:
        raise InputError(f"{path} holds no files named {pattern}. {source}")
    return [members[name] for name in sorted(members)]
