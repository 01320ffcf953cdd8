"""The tests' own handling of Docker."""

import os
import uuid

import pytest

from tests.docker.stack import BASE_IMAGE, docker, is_too_old, moving_tag, require_engine, succeeds_within


def test_only_a_numbered_older_compose_is_refused():
    versions = ["1.29.2", "2.9.0", "v2.25.1\n", "2.26.0", "2.100.0", "5.5.0-desktop.1", "dev", ""]
    assert [*filter(is_too_old, versions)] == versions[:3]


def test_a_client_that_hangs_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text("#!/bin/sh\nexec sleep 600\n")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert not succeeds_within(0.1, "info")


@pytest.mark.docker
def test_a_moved_tag_leaves_no_image_behind():
    require_engine()
    tag = f"rlhf-test-moved:{uuid.uuid4().hex[:8]}"
    container = docker("create", BASE_IMAGE, "true").stdout.strip()
    try:
        old = docker("commit", container, tag).stdout.strip()
        with moving_tag(tag):
            pass
        assert succeeds_within(60, "image", "inspect", old)
        with moving_tag(tag):
            docker("tag", BASE_IMAGE, tag)
        assert not succeeds_within(60, "image", "inspect", old)
        assert succeeds_within(60, "image", "inspect", BASE_IMAGE)
    finally:
        docker("rm", container)
        docker("rmi", tag, check=False)
