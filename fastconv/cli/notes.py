"""The keys that the train command stores in a model's notes. They are part of the file format."""

FORMAT_NOTE = "format"  # the SampleFormat of the training data
SETTINGS_NOTE = "command"
TEST_FINGERPRINT_NOTE = "command_test_data"
CONTENT_SPLIT_NOTE = "command_splits_by_content"  # absent where undivided data is split by position

# Left out of model.safetensors, so that a published model reveals none of the user's paths.
CHECKPOINT_ONLY_NOTES = (SETTINGS_NOTE, TEST_FINGERPRINT_NOTE, CONTENT_SPLIT_NOTE)
