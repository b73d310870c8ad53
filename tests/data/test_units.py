"""Places on the map, and the size of a pixel."""

import numpy as np
import pyproj
import pytest
import rasterio
from rasterio.control import GroundControlPoint

from segcli.data import georeference, pixel_size_of
from segcli.errors import UserError
from tests.data.helpers import H, W, photo, save

CUSTOM = "+proj=lcc +lat_1=20 +lat_2=30 +lon_0=3 +datum=WGS84 +units=ft"


def write_map(path, driver="GTiff", **place):
    with rasterio.open(path, "w", driver, W, H, 3, dtype="uint8", **place) as file:
        file.write(photo().transpose(2, 0, 1))
    return path


@pytest.mark.parametrize("crs", ["EPSG:32632", "EPSG:3857", "EPSG:3395", "ESRI:54009", "EPSG:4326", CUSTOM])
@pytest.mark.parametrize(("name", "driver"), [("a.tif", "GTiff"), ("a.png", "PNG")])
def test_areas_are_those_on_the_ground(tmp_path, crs, name, driver):
    x, y = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(10, 60)
    side = 1e-5 if crs == "EPSG:4326" else 0.5
    grid = rasterio.Affine(side, 0, x, 0, -side, y)
    size = pixel_size_of(write_map(tmp_path / name, driver, crs=crs, transform=grid))
    corners = np.array([grid * corner for corner in ((0, 0), (0, H), (W, H), (W, 0))])
    outline = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(*corners.T)
    area = pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*outline)[0]
    assert size.unit == "m" and size.area * H * W == pytest.approx(area, rel=0.005)
    assert crs != "EPSG:32632" or size.area == 0.25


def test_control_points_place_an_image_or_stop(tmp_path):
    corners = ((0, 0), (0, W), (H, 0), (H, W))
    points = [GroundControlPoint(row, column, 5e5 + 2 * column, 4e6 - 2 * row) for row, column in corners]
    place = georeference(str(write_map(tmp_path / "a.tif", gcps=points, crs="EPSG:32633")))
    np.testing.assert_allclose(place.to_map, [[2, 0, 5e5], [0, -2, 4e6], [0, 0, 1]], atol=1e-6)
    assert place.epsg == 32633
    points[-1].x += 40
    with pytest.raises(UserError, match="gdalwarp"):
        georeference(str(write_map(tmp_path / "b.tif", gcps=points, crs="EPSG:32633")))


def test_a_world_file_names_the_first_pixel_by_its_centre(tmp_path):
    save(tmp_path / "a.pgw", "2\n0\n0\n-2\n500001,0\n3999999\n")
    place = georeference(str(save(tmp_path / "a.png", photo())))
    np.testing.assert_array_equal(place.to_map, [[2, 0, 5e5], [0, -2, 4e6], [0, 0, 1]])


@pytest.mark.parametrize(
    ("units", "wanted"),
    [("unit=mm\nyunit=micron", (0.5, 0.0005, "mm")), ("unit=\\u03BCm", (0.5, 0.5, "um"))],
)
def test_imagej_units(tmp_path, units, wanted):
    options = {"description": f"ImageJ=1.54f\n{units}\n", "metadata": None, "resolution": (2, 2)}
    size = pixel_size_of(save(tmp_path / "a.tif", photo(), **options))
    assert (size.width, size.height, size.unit) == pytest.approx(wanted)


@pytest.mark.parametrize(("dpi", "unit"), [(220, "px"), (400, "px"), (50_800, "um")])
def test_a_size_for_printing_is_no_calibration(tmp_path, dpi, unit):
    assert pixel_size_of(save(tmp_path / "a.tif", photo(), resolution=(dpi, dpi))).unit == unit


def test_only_the_named_picture_is_opened(tmp_path):
    grid = rasterio.Affine(2, 0, 5e5, 0, -2, 4e6)
    odd = write_map(tmp_path / "a.tif", crs="EPSG:32633", transform=grid).rename(tmp_path / "a #1!?b=c.tif")
    assert georeference(str(odd)).epsg == 32633
    # A virtual raster could name any address.
    virtual = '<VRTDataset rasterXSize="1" rasterYSize="1"><VRTRasterBand dataType="Byte"/></VRTDataset>'
    save(tmp_path / "b.png.aux.xml", "<PAMDataset/>")
    with pytest.raises(UserError, match="cannot be read"):
        georeference(str(save(tmp_path / "b.png", virtual)))
