"""The limits on a request's images, on every route."""

MAX_IMAGES = 8
MAX_IMAGE_BYTES = 8 * 2**20
MAX_PIXELS = 25_000_000
# Many processors scale the shorter side up to their size, which makes gigabytes of a sliver.
MAX_ASPECT_RATIO = 200
