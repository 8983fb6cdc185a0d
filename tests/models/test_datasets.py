import gzip
import io
import tarfile

import numpy as np
import pytest

from perturbax import InputError
from perturbax.models import datasets

RATINGS = "userId,movieId,rating,timestamp\n7,31,2.5,100\n7,1029,3.0,101\n2,31,5.0,102\n"
COVER = ",".join(["12"] * 54)
SGML = (
    b'<!DOCTYPE lewis SYSTEM "lewis.dtd">\n<REUTERS><TEXT><BODY>Caf\xe9 &lt;A>\nrose</BODY></TEXT>'
    b"</REUTERS>\n<REUTERS><TEXT>brief</TEXT></REUTERS>\n"
)
POSTS = {
    "20news-bydate-train/sci.med/2": b"From: a\n\nsecond\n\npart",
    "20news-bydate-test/sci.med/1": b"From: b\r\nLines: 1\r\n\r\nfirst \xe9",
}


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


@pytest.fixture(params=["", ".gz"])
def write(request, tmp_path):
    """Writes a file, plain or gzipped, and returns its folder."""

    def write(name, data):
        data = data.encode() if isinstance(data, str) else data
        (tmp_path / f"{name}{request.param}").write_bytes(
            gzip.compress(data) if request.param else data
        )
        return tmp_path

    return write


def test_mnist(write):
    images = np.arange(24).reshape(2, 3, 4)
    write("train-images-idx3-ubyte", idx(images))
    found = datasets.read_mnist(write("train-labels.idx1-ubyte", idx(np.array([7, 1]))))
    assert [x.tolist() for x in found] == [images.tolist(), [7, 1]]
    with pytest.raises(InputError, match="2 images but 3 labels"):
        datasets.read_mnist(write("train-labels-idx1-ubyte", idx(np.arange(3))))


@pytest.mark.parametrize(
    "text",
    [
        RATINGS,
        RATINGS.replace("\n", ",note\n"),
        "\ufeff" + RATINGS.upper().replace("\n", "\r\n"),
        RATINGS.replace(",", ";").replace(".", ","),
        RATINGS.replace(",", "\t").replace("\n", "\r"),
        "Ratings, October 2016\n\n" + RATINGS.replace("\n", ",\n,,,,\n"),
        'Rating, "Movie ID", user_id\n"2.5", 31, 7\n3, 1029, 7\n5, 31, 2',
    ],
)
def test_movielens_as_people_save_it(write, text):
    found = datasets.read_movielens(write("Ratings.csv", text))
    assert [x.tolist() for x in found] == [[1, 1, 0], [0, 1, 0], [2.5, 3, 5]]


def test_jester(write):
    found = datasets.read_jester(write("jester-data-1.csv", "2,-7.5,99,10\n1,99,0,99\n"))
    assert [x.tolist() for x in found] == [[0, 0, 1], [0, 2, 1], [-7.5, 10, 0]]


def test_covertype_prefers_the_whole_set(write):
    write("covtype-sample1.data", f"{COVER},3\n")
    features, labels = datasets.read_covertype(write("covtype.data", f"{COVER},1\n{COVER},7\n"))
    assert (features.tolist(), labels.tolist()) == ([[12] * 54] * 2, [0, 6])


@pytest.mark.parametrize("packed", [False, True])
def test_reuters(write, packed):
    name = "reut2-000.sgm"
    folder = write("reuters21578.tar", tar({name: SGML})) if packed else write(name, SGML)
    assert datasets.read_reuters(folder) == ["Café <A>\nrose"]


def test_newsgroups_packed_or_not(write, tmp_path):
    expected = ["first é", "second\n\npart"]
    assert datasets.read_newsgroups(write("20news-bydate.tar", tar(POSTS))) == expected
    for name, data in POSTS.items():
        (path := tmp_path / "open" / name).parent.mkdir(parents=True)
        path.write_bytes(data)
    assert datasets.read_newsgroups(tmp_path / "open") == expected


def test_tokenize():
    texts = ["The cat, the DOG; a cat", "the dog", "the yak and cat", "the"]
    documents, words = datasets.tokenize(texts, min_texts=2, max_share=0.5, max_length=2)
    assert (words, [x.tolist() for x in documents]) == (["cat", "dog"], [[0, 1], [1], [0]])
    with pytest.raises(InputError, match="Give more texts"):
        datasets.tokenize(texts)


@pytest.mark.parametrize(
    "name", ["mnist", "covertype", "movielens", "jester", "newsgroups", "reuters"]
)
def test_a_missing_file_says_where_to_get_it(tmp_path, name):
    with pytest.raises(InputError, match=r"There is no .* in .*absent\. .*https?://"):
        getattr(datasets, f"read_{name}")(tmp_path / "absent")


@pytest.mark.parametrize(
    ("reader", "name", "data", "message"),
    [
        ("mnist", "train-images-idx3-ubyte", b"<html>", "not an IDX file"),
        ("mnist", "train-images-idx3-ubyte", idx(np.ones((2, 2, 2)))[:-1], "8 values but holds 7"),
        ("movielens", "ratings.csv.gz", gzip.compress(RATINGS.encode())[:-9], "not a whole gzip"),
        ("movielens", "ratings.csv", RATINGS.encode("utf-16"), "Save it as CSV in UTF-8"),
        ("movielens", "ratings.csv", "", "no rows of numbers"),
        ("movielens", "ratings.csv", "1,2,3,4\n", "needs a header line"),
        ("movielens", "ratings.csv", RATINGS.replace("2.5", "good"), "line 2: found 'good'"),
        ("movielens", "ratings.csv", RATINGS.replace("3.0", ""), "line 3: found an empty cell"),
        (
            "movielens",
            "ratings.csv",
            RATINGS.replace("3.0", "30"),
            "line 3: found 30 where a rating",
        ),
        ("movielens", "ratings.csv", RATINGS.replace("1029", "1.029"), "a movie's id"),
        (
            "movielens",
            "ratings.csv",
            RATINGS + "1,2\n",
            "line 5 has 2 values, but an earlier line has 4",
        ),
        ("movielens", "ratings.csv", "x" * 200_000, "line 1 is not CSV"),
        ("jester", "jester.csv", "1,nan\n", "found nan where a rating"),
        ("jester", "jester.csv", "-7.5,3\n", "the number of jokes rated"),
        ("covertype", "covtype.data", "1,2\n", "2 columns, not 55"),
        ("covertype", "covtype.data", f"{COVER},0\n", "a cover type from 1 to 7"),
        ("reuters", "reut2-000.sgm", SGML[:80], "cut short"),
        ("newsgroups", "20news-bydate.tar", tar(POSTS)[:520], "not a whole tar archive"),
        ("newsgroups", "20news-bydate.tar", tar({"a": b""}), "holds no files named"),
    ],
    # Bytes make no id: a gzip header holds the time, and parallel workers must agree on the ids.
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_bad_files(tmp_path, reader, name, data, message):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(InputError, match=message):
        getattr(datasets, f"read_{reader}")(tmp_path)


def test_the_published_data(data_dir):
    images, labels = datasets.read_mnist(data_dir / "mnist")
    assert (images.shape, labels[:4].tolist()) == ((60_000, 28, 28), [5, 0, 4, 1])
    assert set(datasets.read_covertype(data_dir / "covertype")[1].tolist()) == set(range(7))
    users, movies, ratings = datasets.read_movielens(data_dir / "movielens")
    assert (users.max() + 1, movies.max() + 1, len(ratings)) == (671, 9066, 100_004)
    assert len(datasets.read_jester(data_dir / "jester")[2]) == 1_810_455
    assert len(datasets.read_newsgroups(data_dir / "20newsgroups")) == 18_846
    assert len(datasets.read_reuters(data_dir / "reuters21578")) == 19_043
