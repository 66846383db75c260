"""Size limits for model files. Published networks are far smaller, so a file that exceeds one is assumed corrupt."""

MAX_TEXT_BYTES = 2**20
"""The maximum size of a cfg or .names file."""
MAX_LAYERS = 1024
MAX_CLASSES = 2**15
MAX_WINDOW = 255
"""The maximum size, stride, dilation and padding of a layer."""
MAX_BOX_FACTOR = 2**20
"""The maximum anchor side and `scale_x_y`, so that boxes and their areas stay finite in float32."""
MAX_WEIGHTS = 2**30
MAX_FEATURE_VALUES = 2**32
"""The maximum total element count of the input and all layer outputs, for one image."""

MAX_GGUF_TENSORS = 5 * MAX_LAYERS
MAX_GGUF_KEYS = 256
MAX_GGUF_LIST_ITEMS = MAX_CLASSES + 1024
"""The maximum total item count of all metadata arrays."""
