"""A fixture for what the plugin for vLLM says."""

import logging

import pytest

from torch_fp8.integrations.vllm import HOST


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(HOST._logger, "handlers", [caplog.handler])
    monkeypatch.setattr(HOST, "_said", set())
    monkeypatch.setattr(HOST._logger, "propagate", False)
    caplog.set_level(logging.INFO, HOST._logger.name)
    return caplog
