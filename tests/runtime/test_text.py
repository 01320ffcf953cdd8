import logging

import pytest

from rlhf.runtime.network import is_http
from rlhf.runtime.text import WarnOnce


def test_each_kind_of_warning_is_logged_once_by_each_owner(caplog):
    for warn_once in (WarnOnce(logging.getLogger("first")), WarnOnce(logging.getLogger("second"))):
        warn_once("%s failed", "a")
        warn_once("%s failed", "b")
        warn_once("%s failed", "c", key="other")
    assert caplog.messages == ["a failed", "c failed"] * 2


@pytest.mark.parametrize("url", ["host:8000", "ftp://host", "http://", "http://h:0", "http://h:70000", "http://h/a b"])
def test_a_malformed_url_is_refused(url):
    assert not is_http(url) and is_http("https://user:key@[::1]:8000/v1?a=b")
