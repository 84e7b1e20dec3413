"""The types of feature transformer that a plan can name, and that a model file can hold."""

from latewood.features.base import FeatureTransformer
from latewood.features.holidays import EventTransformer, HolidayTransformer
from latewood.features.interactions import DifferenceTransformer, ProductTransformer, RatioTransformer
from latewood.features.lags import LagTransformer
from latewood.features.linear import RidgeTransformer
from latewood.features.neighbors import NearestNeighborsTransformer
from latewood.features.random_intercept import RandomIntercept
from latewood.features.seasonal import SeasonalTransformer
from latewood.features.series_index import SeriesIndex
from latewood.features.target_encoding import SharedTargetEncoder, StaticTargetEncoder, TargetEncoder
from latewood.features.text import TextRidgeTransformer
from latewood.features.within_group import GroupCenteringTransformer

# Those that a plan can name, in pipeline order. The ridge model is first, since others use its residuals.
SelectableTransformer = (
    RidgeTransformer
    | TargetEncoder
    | SharedTargetEncoder
    | RandomIntercept
    | LagTransformer
    | DifferenceTransformer
    | RatioTransformer
    | ProductTransformer
    | GroupCenteringTransformer
    | NearestNeighborsTransformer
    | TextRidgeTransformer
    | SeasonalTransformer
    | EventTransformer
)

StoredTransformer = SelectableTransformer | StaticTargetEncoder | HolidayTransformer | SeriesIndex
TRANSFORMER_TYPES: dict[str, type[FeatureTransformer]] = {
    transformer_type.__struct_config__.tag: transformer_type for transformer_type in SelectableTransformer.__args__
}
