import base64
import logging
import multiprocessing
import os
import pickle
import sys
import traceback
from datetime import UTC, datetime

import pytest

from feedframe.ops.errors import InputError
from feedframe.ops.io.object_requests import ObjectChangedError, ObjectNotFoundError, StorageError
from feedframe.ops.io.storage import Storage
from feedframe.ops.io.url_allowlist import UrlAllowlist
from feedframe.ops.io.urls import redact_url
from tests.support.s3_server import ACCESS_KEY_ID, SECRET_ACCESS_KEY

CONTENT = bytes(range(256)) * 8


@pytest.fixture
def storage(s3_server):
    return Storage(s3_server.storage_options | {"max_retries": 2})


@pytest.fixture(params=["local", "s3"])
def directory(request, tmp_path, bucket):
    return str(tmp_path) if request.param == "local" else bucket


@pytest.fixture(params=["s3", "http"])
def url(request, s3_server, bucket):
    s3_server.put_object(f"{bucket}/data.bin", CONTENT)
    return f"{bucket if request.param == 's3' else s3_server.get_http_url(bucket)}/data.bin"


def write_object(storage, location, content=CONTENT):
    with storage.write_atomically(location) as file:
        file.write(content)


def format_exception_chain(error):
    """Include the contexts that `raise ... from None` hides, since error trackers record them."""
    return (
        "" if error is None else "".join(traceback.format_exception(error)) + format_exception_chain(error.__context__)
    )


def test_patterns_expand_in_order(storage, directory):
    for name in ["a-08.tar", "a-09.tar", "a-10.tar", "b #%41.tar", ".hidden.tar", "sub/deep/c.tar"]:
        write_object(storage, f"{directory}/{name}", name.encode())

    def expand(*patterns):
        objects = storage.expand_patterns([f"{directory}/{pattern}" for pattern in patterns])
        names = [info.name.removeprefix(f"{directory}/") for info in objects]
        assert [info.size for info in objects] == list(map(len, names))
        return names

    assert expand("*.tar") == ["a-08.tar", "a-09.tar", "a-10.tar", "b #%41.tar"]
    assert expand("a-{09..10}.tar", "b #%41.tar", "a-?8.tar") == ["a-09.tar", "a-10.tar", "b #%41.tar", "a-08.tar"]
    assert expand("**/[bc]*.tar") == ["b #%41.tar", "sub/deep/c.tar"]
    assert expand("{sub,s*}/*/c.tar") == ["sub/deep/c.tar"] * 2
    with pytest.raises(ObjectNotFoundError, match=r"a-11\.tar: [Nn]o such"):
        expand("a-{10..11}.tar")
    with pytest.raises(ObjectNotFoundError, match=r"\*\.zip: no file matches"):
        expand("*.zip")
    assert storage.list_objects(f"{directory}/missing") == []


def test_oversized_brace_pattern_is_rejected(monkeypatch):
    monkeypatch.setattr("feedframe.ops.io.storage.MAX_PATTERN_EXPANSIONS", 99)
    with pytest.raises(InputError, match="more than 99 files"):
        Storage().expand_patterns("{0..9}{0..9}.tar")


def test_range_read_detects_changed_and_deleted_object(storage, directory):
    write_object(storage, location := f"{directory}/data.bin")
    if "://" not in location:
        os.utime(location, (0, 0))  # Two writes may fall within one tick of the file system's clock.
    (info,) = storage.expand_patterns(f"{directory}/*")
    assert storage.read_range(info, 250, 260) == CONTENT[250:260]
    assert storage.read_range(info, 2040, 9999) == CONTENT[2040:]
    for change in (CONTENT[::-1], CONTENT[:100], None):
        write_object(storage, location, change) if change else storage.delete_object(location)
        with pytest.raises(ObjectChangedError, match=r"data\.bin: the object was changed or deleted"):
            storage.read_range(info, 250, 260)


def test_failed_write_leaves_no_object(storage, directory):
    with pytest.raises(ZeroDivisionError), storage.write_atomically(f"{directory}/data.bin") as file:
        file.write(CONTENT)
        file.write(1 / 0)
    assert storage.list_objects(directory) == []


def test_marker_is_created_only_once(storage, directory):
    assert [storage.create_marker(f"{directory}/new/marker") for _ in range(2)] == [True, False]


def test_multipart_upload_is_retried(storage, s3_server, bucket):
    s3_server.inject_fault("drop", 1, path="partNumber=2")
    write_object(storage, f"{bucket}/large.bin", content := CONTENT * 8500)
    assert s3_server.get_object(f"{bucket}/large.bin") == content


@pytest.mark.parametrize("fault", ["unavailable", "drop", "truncate"])
def test_transient_failure_is_retried_and_is_never_an_input_error(storage, s3_server, url, fault):
    info = storage.get_info(url)
    s3_server.inject_fault(fault, 2)
    assert storage.read_range(info, 10, 1000) == CONTENT[10:1000]
    s3_server.inject_fault(fault, 1)
    assert storage.read_object(url, 4096) == (info, CONTENT)
    s3_server.inject_fault(fault)
    with pytest.raises(StorageError, match=r"data\.bin: the request failed after 2 retries") as error:
        storage.read_object(url, 4096)
    assert not isinstance(error.value, InputError)


def test_permanent_failure_names_object_and_cause_without_retries(storage, s3_server, url):
    with pytest.raises(ObjectNotFoundError, match=r"data\.bin2: no such object \(HTTP 404"):
        storage.read_object(f"{url}2", 4096)
    with pytest.raises(InputError, match=r"data\.bin: the size of 2,048 bytes exceeds"):
        storage.read_object(url, 2047)
    s3_server.inject_fault("deny")
    with pytest.raises(StorageError, match=r"data\.bin: access denied \(HTTP 403"):
        storage.read_object(url, 4096)
    assert len(s3_server.requests) == 3


@pytest.mark.parametrize("fault", ["deny", "unavailable", "drop"])
def test_errors_and_logs_contain_no_credentials(s3_server, url, fault, caplog):
    caplog.set_level(logging.DEBUG)
    storage = Storage(s3_server.storage_options | {"max_retries": 0, "session_token": "dummy-token"})
    url = url.replace("http://", "http://dummy-user:dummy-password@") + "?X-Signature=dummy" * url.startswith("http")
    texts = [repr(storage), repr(storage.get_info(url))]
    s3_server.inject_fault(fault)
    with pytest.raises(StorageError) as error:
        storage.read_object(url, 4096)
    texts += [format_exception_chain(error.value), caplog.text]
    assert "dummy" not in "".join(texts)


@pytest.mark.parametrize(
    ("location", "options", "message"),
    [
        ("s3://user:{secret}@bucket/key", {}, "^s3://bucket/key: pass credentials in storage_options="),
        ("s3://bucket/key", {"secret": SECRET_ACCESS_KEY}, "'secret' is not valid"),
        ("s3://bucket/key", {"skip_signature": SECRET_ACCESS_KEY}, "invalid storage_options"),
        ("s3://bucket/a/../key", {}, "cannot contain"),
        ("s3://*/key", {}, "bucket name cannot contain a wildcard"),
        ("s3://bucket/key", {"max_concurrency": 0}, "at least 1"),
    ],
)
def test_invalid_location_or_option_is_rejected(s3_server, location, options, message):
    with pytest.raises(InputError, match=message) as error:
        Storage(s3_server.storage_options | options).expand_patterns(location.format(secret=SECRET_ACCESS_KEY))
    assert SECRET_ACCESS_KEY not in format_exception_chain(error.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://id:se/cret@bucket/a@2x.jpg", "s3://bucket/a@2x.jpg"),
        ("https://user:se?cr#et@host/a.jpg?signature", "https://host/a.jpg"),
        ("https://user:se@cret@host:8080/a.jpg", "https://host:8080/a.jpg"),
        ("https://host:8080/a@2x.jpg", "https://host:8080/a@2x.jpg"),
        ("http://[::1]:8080/a@2x.jpg", "http://[::1]:8080/a@2x.jpg"),
        ("s3://bucket/a:b@c?d", "s3://bucket/a:b@c?d"),
    ],
)
def test_redaction_removes_unescaped_passwords(url, expected):
    assert redact_url(url) == expected


def test_failing_credential_provider_is_reported_without_its_message(s3_server, bucket):
    def get_credentials():
        raise ValueError(SECRET_ACCESS_KEY)

    storage = Storage(s3_server.storage_options | {"credential_provider": get_credentials, "max_retries": 0})
    with pytest.raises(StorageError, match="no credentials could be obtained") as error:
        storage.get_info(f"{bucket}/key")
    assert SECRET_ACCESS_KEY not in format_exception_chain(error.value)


def test_missing_credentials_are_retried_fully_only_after_a_success(s3_server, bucket):
    s3_server.put_object(url := f"{bucket}/key", CONTENT)
    outcomes = [False] * 3 + [True] + [False] * 3 + [True]

    def get_credentials():
        if not outcomes.pop(0):
            raise ValueError
        return {"access_key_id": "dummy", "secret_access_key": "dummy", "expires_at": datetime(2000, 1, 1, tzinfo=UTC)}

    storage = Storage(s3_server.storage_options | {"credential_provider": get_credentials, "max_retries": 10})
    with pytest.raises(StorageError, match=r"no credentials could be obtained.*skip_signature"):
        storage.get_info(url)
    assert len(outcomes) == 5
    assert storage.get_info(url).size == storage.get_info(url).size == len(CONTENT)
    assert not outcomes


def test_missing_extra_gives_install_command(storage, bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(InputError, match=r'pip install "\.\[storage\]"'):
        storage.get_info(f"{bucket}/key")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_providers_read_ranges_from_their_endpoint(s3_server, bucket, scheme):
    """Their requests for an object have the same form as S3's."""
    s3_server.put_object(f"{bucket}/data.bin", CONTENT)
    options = {
        "gs": {"base_url": s3_server.endpoint, "skip_signature": True, "bearer_token": "dummy"},
        "az": {"endpoint": s3_server.endpoint, "skip_signature": True, "account_name": "dummy", "token": "dummy"},
    }
    storage = Storage(options[scheme] | {"max_retries": 0})
    info = storage.get_info(f"{bucket.replace('s3', scheme)}/data.bin")
    assert (info.size, storage.read_range(info, 5, 9)) == (len(CONTENT), CONTENT[5:9])


def test_concurrency_is_bounded(s3_server, url):
    storage = Storage(s3_server.storage_options | {"max_concurrency": 3})
    s3_server.latency_seconds = 0.05
    futures = [storage.thread_pool.submit(storage.get_info, url) for _ in range(9)]
    assert {future.result().size for future in futures} == {len(CONTENT)}
    assert s3_server.max_active_request_count == 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_storage_works_after_pickling_and_in_forked_daemon(storage, url):
    info = storage.thread_pool.submit(storage.get_info, url).result()
    assert pickle.loads(pickle.dumps(storage)).read_range(info, 0, 9) == CONTENT[:9]

    def read_in_child():
        parts = storage.thread_pool.map(lambda start: storage.read_range(info, start, start + 512), range(0, 2048, 512))
        assert b"".join(parts) == CONTENT
        assert not storage.exists(f"{url}2")

    child = multiprocessing.get_context("fork").Process(target=read_in_child, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_http_credentials_are_not_sent_to_another_origin(s3_server, bucket):
    s3_server.put_object(f"{bucket}/data.bin", CONTENT)
    url = s3_server.get_http_url(f"{bucket}/data.bin")
    s3_server.inject_fault("redirect", path="/moved", to=url.replace("127.0.0.1", "localhost"))
    storage = Storage(s3_server.storage_options | {"headers": {"X-Api-Key": "key"}})
    assert storage.read_object(f"{s3_server.endpoint.replace('//', '//user:p%40ss@')}/moved", 4096)[1] == CONTENT
    first, second = (request.headers for request in s3_server.requests)
    assert (first["authorization"], first["x-api-key"]) == (f"Basic {base64.b64encode(b'user:p@ss').decode()}", "key")
    assert not {"authorization", "x-api-key"} & set(second)
    assert ACCESS_KEY_ID not in str(first)


def test_redirect_loop_is_an_error(s3_server):
    s3_server.inject_fault("redirect", to="/loop")
    with pytest.raises(InputError, match="redirects more than 10 times"):
        Storage().get_info(f"{s3_server.endpoint}/loop")


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("http://localhost:1/images/a..b/1.jpg?signature=/../", True),
        ("http://user:password@LOCALHOST:1/images/1.jpg", True),
        ("s3://bucket/any/key?.jpg", True),
        ("http://localhost:1/images-private/1.jpg", False),
        ("http://localhost:12/images/1.jpg", False),
        ("https://localhost:1/images/1.jpg", False),
        ("http://localhost:1@127.0.0.1:2/images/1.jpg", False),
        ("http://127.0.0.1:2\\@localhost:1/images/1.jpg", False),
        ("http://127.0.0.1:2#@localhost:1/images/1.jpg", False),
        ("http://localhost:1/images/../private/1.jpg", False),
        ("http://localhost:1/images/%2e%2E%2fprivate/1.jpg", False),
        ("http://localhost:1/images/..\\private/1.jpg", False),
        ("s3://bucket-private/1.jpg", False),
        ("gs://bucket/1.jpg", False),
    ],
)
def test_allowlist_matches_origin_and_whole_segments(url, is_allowed):
    assert UrlAllowlist(["http://localhost:1/images", "s3://bucket/"]).contains(url) == is_allowed


@pytest.mark.parametrize("prefix", ["https://", "s3://", "https://*", "images/", True])
def test_allowlist_prefix_must_name_host_or_bucket(prefix):
    with pytest.raises(InputError, match="must name a host or a bucket"):
        UrlAllowlist([prefix])
