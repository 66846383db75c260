"""The class methods that create a frame from files, tables or a dataset."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from feedframe.dataframe.plan.step_recording import describe_call
from feedframe.dataframe.sources.arrow import build_plan_from_table
from feedframe.dataframe.sources.directory import build_plan_from_directory
from feedframe.dataframe.sources.indexable_dataset import build_plan_from_dataset
from feedframe.dataframe.sources.shard_constructors import ShardSourceMixin
from feedframe.ops.io.files import StrPath
from feedframe.ops.io.storage import StorageOptions


class SourceMixin(ShardSourceMixin):
    @classmethod
    def from_folder(
        cls,
        root: StrPath,
        classes: Iterable[str] | None = None,
        *,
        split: str | None = None,
        labels: bool = True,
        storage_options: StorageOptions | None = None,
        seed: int = 0,
    ) -> Self:
        """Create a frame of the image files under a directory, sorted by path.

        Each subdirectory is a class, and classes are indexed in sorted order.

        Args:
            root: The directory to search recursively: a path, or an `s3://`, `gs://` or `az://` URL.
            classes: The class names in label order. Images in any other subdirectory are an error.
            split: Selects one of several split directories, such as `train/` and `val/`.
            labels: If False, read every image at any depth, and omit the `label` column.
            storage_options: The endpoint, credentials and limits for a URL. `read_image` uses them too.
            seed: The seed of all random steps.

        Returns:
            A frame with the column `path` and, if there are class directories, `label`.

        Raises:
            InputError: If there are no images, `root` has split directories and `split` is not given, or the
                images do not match the class directories.
            StorageError: If listing a bucket is denied, or fails after all retries.

        Example:
            >>> frame = DataFrame.from_folder("pets", split="train").read_image("path")
        """
        call = describe_call("from_folder", str(root), **({} if split is None else {"split": split}))
        return cls.from_plan(build_plan_from_directory(root, classes, split, labels, storage_options, seed, call))

    @classmethod
    def from_csv(
        cls,
        path: StrPath,
        types: Mapping[str, Any] | None = None,
        *,
        names: Sequence[str] | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        seed: int = 0,
    ) -> Self:
        """Create a frame from a UTF-8 CSV file.

        Title lines above the header and blank rows are skipped. A column is numeric if all its cells are numbers,
        and text otherwise. Identifiers such as 000123 keep their leading zeros.

        Args:
            path: The CSV file.
            types: Maps column names to types, such as `str`, `int` or `float`, overriding type inference.
            names: The column names of a file without a header.
            delimiter: The field separator. Required only if the file is ambiguous.
            decimal: The decimal separator, "." or ",". Required only if the file is ambiguous.
            seed: The seed of all random steps.

        Returns:
            A frame with the columns of the file.

        Raises:
            InputError: If the file is malformed or ambiguous. The message names the line or the required argument.

        Example:
            >>> DataFrame.from_csv("train.csv", types={"id": str}).read_image("id", pattern="train/{}.jpg")
        """
        from feedframe.dataframe.formats.csv import read_csv_table

        table = read_csv_table(path, types, names=names, delimiter=delimiter, decimal=decimal)
        return cls.from_plan(build_plan_from_table(table, seed, describe_call("from_csv", str(path))))

    @classmethod
    def from_arrow(cls, table: Any, *, seed: int = 0) -> Self:
        """Create a frame from an Arrow table, or from a pandas or polars dataframe.

        A null becomes NaN in a float column, an empty list in a list column, and None otherwise.

        Args:
            table: A table that implements the Arrow stream protocol.
            seed: The seed of all random steps.

        Returns:
            A frame with the columns of `table`.

        Raises:
            InputError: If `table` cannot be converted to Arrow, or has duplicate column names.

        Example:
            >>> DataFrame.from_arrow(pandas.read_excel("labels.xlsx"))
        """
        return cls.from_plan(build_plan_from_table(table, seed, describe_call("from_arrow", table)))

    @classmethod
    def from_dataset(cls, dataset: Any, columns: str | Iterable[str] | None = None, *, seed: int = 0) -> Self:
        """Create a frame from an indexable dataset.

        Each item is fetched once per row, on a worker thread. Pillow color images become RGB arrays. Masks and
        depth maps keep their stored values.

        Args:
            dataset: An object that supports `len(dataset)` and `dataset[index]`.
            columns: The names for the values of a tuple item, or the keys to select from a dict item. If omitted,
                item 0 is fetched immediately to infer them. A pair that starts with an image becomes `image`
                and `label`.
            seed: The seed of all random steps.

        Returns:
            A frame with one row per item.

        Raises:
            InputError: If `dataset` is not indexable, or the column names are not unique or cannot be inferred.

        Example:
            >>> DataFrame.from_dataset(torchvision.datasets.CIFAR10("data"))
        """
        call = f"from_dataset(<{type(dataset).__name__}>)"
        return cls.from_plan(build_plan_from_dataset(dataset, columns, seed, call))
