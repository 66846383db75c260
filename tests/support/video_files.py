"""Small videos whose frames show their own index."""

from fractions import Fraction

import av
import numpy as np

HEIGHT, WIDTH = 48, 80
_BIT_COUNT = 10


def draw_frame(index):
    """The top half shows `index` as black and white stripes, and the bottom half is red on the left."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[: HEIGHT // 2] = 255 * (index >> np.arange(_BIT_COUNT) & 1).repeat(WIDTH // _BIT_COUNT)[:, None]
    pixels[HEIGHT // 2 :, : WIDTH // 4] = 200, 40, 30
    return pixels


def read_frame_index(pixels):
    stripes = np.asarray(pixels)[len(pixels) // 4, :, 1].reshape(_BIT_COUNT, -1).mean(axis=1)
    return int((stripes > 128) @ (1 << np.arange(_BIT_COUNT)))


def encode_video(path, frames=40, codec="libx264", milliseconds=None, configure=None, muxer_options=None, **options):
    """`frames` is a count or a list of images. `milliseconds` are their timestamps, by default 40 apart."""
    images = list(map(draw_frame, range(frames))) if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=muxer_options or {}) as container:
        stream = container.add_stream(codec, rate=25, options={"g": "10", "threads": "1"} | options)
        context = stream.codec_context
        context.height, context.width = images[0].shape[:2]
        context.pix_fmt = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
        time_base = context.time_base = Fraction(1, 1000 if milliseconds else 25)
        if configure:
            configure(stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_video(path):
    """Return the timestamps and the images of a plain sequential decode."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    return [frame.time for frame in frames], [frame.to_ndarray(format="rgb24") for frame in frames]
