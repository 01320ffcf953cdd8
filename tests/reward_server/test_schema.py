"""Requests generated from the OpenAPI schema, valid and not."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("examples", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(serve, tmp_path, examples):
    names = ["math", "code", "instructions", "format"]
    with serve(",".join(names), options=["code.timeout=1"]) as server:
        # Left to itself it would spend nearly every request on a verifier that does not exist.
        schema = server.http.get("/openapi.json").text.replace('"examples":["math"', '"enum":["math"')
        assert '"enum":["math"' in schema
        (tmp_path / "openapi.json").write_text(schema)
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--seed=0"]
        command += [f"--url={server.http.base_url}", f"--max-examples={examples}", "--phases=coverage,fuzzing"]
        command += ["--checks=not_a_server_error,response_schema_conformance", "--suppress-health-check=all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        assert 'status="error"' not in server.http.get("/metrics").text
