import huggingface_hub.constants
import pytest

import fastconv as fc
from fastconv.models.weight_files import fetch_weights
from tests.models.weights import SMALL, serve_hub

HINT_PATTERN = rf"Fetch \S+/{SMALL.repository}/resolve/main/model.safetensors .*pretrained=PATH or --weights PATH"


def test_cached_download_needs_no_request(tmp_path):
    messages = []
    with serve_hub(tmp_path, b"weights") as request_paths:
        assert fetch_weights(SMALL.repository, messages.append).read_bytes() == b"weights"
        request_paths.clear()
        assert fetch_weights(SMALL.repository, messages.append).read_bytes() == b"weights"
    assert not request_paths and len(messages) == 1 and SMALL.repository in messages[0]


@pytest.mark.parametrize("status", [403, 404, 503])
def test_http_error_names_the_file(tmp_path, status):
    with serve_hub(tmp_path, status=status), pytest.raises(fc.FastconvError, match=f"{status}.*{HINT_PATTERN}"):
        SMALL()


def test_offline_mode_names_the_file(tmp_path):
    with serve_hub(tmp_path) as request_paths:
        huggingface_hub.constants.HF_HUB_OFFLINE = True  # serve_hub restores it
        with pytest.raises(fc.FastconvError, match=HINT_PATTERN):
            SMALL()
    assert not request_paths
