import pytest

import leaselet
from leaselet._connection import discovery


@pytest.mark.parametrize(
    "saved", [b"abc123", b"abc123\r\n\r\n", b"\xef\xbb\xbfabc123\n", " abc123 \r\n".encode("utf-16")]
)
def test_a_token_file_as_editors_save_it(tmp_path, saved):
    (tmp_path / "token").write_bytes(saved)
    assert discovery.read_token(tmp_path / "token") == "abc123"


@pytest.mark.parametrize(
    ("saved", "words"), [(b"\n", "is empty"), (b"secret\nsecond", "one word"), (b"\xffsecret", "one word")]
)
def test_a_bad_token_file_is_named_but_not_shown(tmp_path, saved, words):
    (tmp_path / "token").write_bytes(saved)
    with pytest.raises(leaselet.AuthError, match=words) as caught:
        discovery.read_token(tmp_path / "token")
    assert str(tmp_path) in str(caught.value) and "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("saved", "words"), [("{", "is damaged"), ("[]", "is damaged"), ('{"format": 2}', "newer Leaselet")]
)
def test_a_cluster_file_that_cannot_be_read(saved, words):
    (discovery.make_home() / "cluster.json").write_text(saved)
    with pytest.raises(leaselet.LeaseletError, match=words):
        leaselet.connect()


def test_arguments_come_before_the_environment_and_that_before_the_home(monkeypatch):
    saved = discovery.ensure_token(discovery.token_path())
    assert discovery.find_cluster(None, None) == ("127.0.0.1:7470", saved)
    discovery.write_background(discovery.Background("127.0.0.1:1", []))
    assert discovery.find_cluster(None, None) == ("127.0.0.1:1", saved)
    monkeypatch.setenv("LEASELET_ADDRESS", "127.0.0.1:2"), monkeypatch.setenv("LEASELET_TOKEN", "set")
    assert discovery.find_cluster(None, None) == ("127.0.0.1:2", "set")
    assert discovery.find_cluster("127.0.0.1:3", "given") == ("127.0.0.1:3", "given")
