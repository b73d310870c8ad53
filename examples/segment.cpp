// Segments an image with an exported model, without segcli. ORT is where onnxruntime is installed.
//
//   g++ -std=c++17 -O2 segment.cpp -o segment -I$ORT/include -L$ORT/lib -lonnxruntime
//   LD_LIBRARY_PATH=$ORT/lib ./segment model-mask.onnx photo.ppm mask.pgm
//
// In conda-forge's onnxruntime-cpp, the headers are in $ORT/include/onnxruntime/core/session.
// The model comes from `segcli export MODEL --output mask`. To need no other library, this reads
// binary PPM (RGB) or PGM (grey), and writes the class indices as PGM.
#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <vector>

struct Image {
    int64_t channels = 0, height = 0, width = 0;
    std::vector<float> values;  // channel after channel, from 0 to 255: the model normalises them itself
};

Image read_image(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("Cannot open " + path);
    Image image;
    std::string kind;
    int white = 0;
    file >> kind >> image.width >> image.height >> white;
    if ((kind != "P5" && kind != "P6") || white != 255 || image.width < 1 || image.height < 1)
        throw std::runtime_error(path + " is not an 8-bit binary PPM or PGM file without comments.");
    file.get();
    image.channels = kind == "P6" ? 3 : 1;
    const int64_t pixels = image.height * image.width;
    image.values.resize(image.channels * pixels);
    for (int64_t pixel = 0; pixel < pixels; ++pixel)
        for (int64_t channel = 0; channel < image.channels; ++channel)
            image.values[channel * pixels + pixel] = file.get();
    if (!file) throw std::runtime_error(path + " is cut short.");
    return image;
}

int main(int count, char** arguments) try {
    if (count != 4) throw std::runtime_error("usage: segment MODEL.onnx IMAGE.ppm MASK.pgm");
    Ort::Env environment;
    environment.DisableTelemetryEvents();
    Ort::Session session(environment, std::filesystem::path(arguments[1]).c_str(), Ort::SessionOptions());
    const auto type = session.GetOutputTypeInfo(0);
    if (type.GetTensorTypeAndShapeInfo().GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8)
        throw std::runtime_error("The model gives no 8-bit mask. Export it with --output mask.");

    Image image = read_image(arguments[2]);
    const int64_t shape[] = {1, image.channels, image.height, image.width};
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto input = Ort::Value::CreateTensor(memory, image.values.data(), image.values.size(), shape, 4);
    const char *input_name = "image", *output_name = "mask";
    const auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);

    std::ofstream file(arguments[3], std::ios::binary);
    file << "P5\n" << image.width << ' ' << image.height << "\n255\n";
    file.write(outputs[0].GetTensorData<char>(), image.height * image.width);
    if (!file.flush()) throw std::runtime_error(std::string("Cannot write ") + arguments[3]);
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
