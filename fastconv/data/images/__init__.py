"""Image decoding, and the labels of images from class directories or from a table."""
