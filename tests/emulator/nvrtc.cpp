// Emulates NVRTC: compiles the same sources with g++, and with ptx_host.cuh in place of common/ptx.cuh.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

namespace {

enum Status { SUCCESS = 0, COMPILATION = 6 };

constexpr int ARCHITECTURES[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

struct Program {
    std::string name, log, image;
    std::map<std::string, std::string> files;
};

std::string read_file(const std::filesystem::path& path) {
    std::stringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

// For mutation tests: replaces the first occurrence of EMULATOR_FIND by EMULATOR_MUTATION.
std::string apply_mutation(std::string source) {
    const char* original = getenv("EMULATOR_FIND");
    const char* mutation = getenv("EMULATOR_MUTATION");
    const size_t offset = original && mutation ? source.find(original) : source.npos;
    return offset == source.npos ? source : source.replace(offset, strlen(original), mutation);
}

}  // namespace

extern "C" {

Status nvrtcVersion(int* major, int* minor) {
    *major = 13;
    *minor = 99;
    return SUCCESS;
}

Status nvrtcGetNumSupportedArchs(int* count) {
    *count = std::size(ARCHITECTURES);
    return SUCCESS;
}
Status nvrtcGetSupportedArchs(int* architectures) {
    memcpy(architectures, ARCHITECTURES, sizeof ARCHITECTURES);
    return SUCCESS;
}

Status nvrtcCreateProgram(Program** program, const char* source, const char* name, int count, const char** headers,
                          const char** names) {
    *program = new Program{name, "", "", {{name, source}}};
    for (int index = 0; index < count; index++) {
        (*program)->files[names[index]] = headers[index];
    }
    return SUCCESS;
}

// SOURCES and LIBRARIES are the emulator's own directories, and TARGET is the flag that it was built with.
Status nvrtcCompileProgram(Program* program, int count, const char** options) {
    std::string directory = std::filesystem::temp_directory_path() / "emulator-XXXXXX";
    std::string flags;
    if (!mkdtemp(directory.data())) {
        return COMPILATION;
    }
    if (getenv("EMULATOR_TRACE")) {
        fprintf(stderr, "emulator: compile %s\n", program->name.c_str());
    }
    program->files["common/ptx.cuh"] = "#include \"ptx_host.cuh\"\n";
    for (const auto& [name, source] : program->files) {
        const std::filesystem::path path = directory + "/" + name;
        std::filesystem::create_directories(path.parent_path());
        std::ofstream(path) << apply_mutation(source);
    }
    for (int index = 0; index < count; index++) {
        flags += strncmp(options[index], "-D", 2) ? "" : std::string(" ") + options[index];
    }
    // Threads must synchronise at one call site, so optimisations that duplicate calls are disabled.
    const std::string command =
        "cd '" + directory +
        "' && g++ -std=c++20 -O1 -fno-thread-jumps -fno-tree-dominator-opts -fno-tree-ch " TARGET
        " -fPIC -fno-plt -fno-exceptions -fno-strict-aliasing "
        "-fsanitize=thread --param tsan-instrument-func-entry-exit=0 -I. -I'" SOURCES "'" +
        flags + " -c -x c++ " + program->name +
        " -o code.o 2>log && g++ -shared -s code.o '" LIBRARIES "/libcuda.so' -o code 2>>log";
    const bool has_failed = system(command.c_str());
    const std::string code = read_file(directory + "/code");
    const size_t bytes = code.size();
    program->log = read_file(directory + "/log");
    program->image = std::string((const char*)&bytes, sizeof bytes) + code;
    std::filesystem::remove_all(directory);
    return has_failed ? COMPILATION : SUCCESS;
}

Status nvrtcGetProgramLogSize(Program* program, size_t* bytes) {
    *bytes = program->log.size() + 1;
    return SUCCESS;
}
Status nvrtcGetProgramLog(Program* program, char* log) {
    strcpy(log, program->log.c_str());
    return SUCCESS;
}
Status nvrtcGetCUBINSize(Program* program, size_t* bytes) {
    *bytes = program->image.size();
    return SUCCESS;
}
Status nvrtcGetCUBIN(Program* program, char* image) {
    program->image.copy(image, program->image.size());
    return SUCCESS;
}
Status nvrtcDestroyProgram(Program** program) {
    delete *program;
    return SUCCESS;
}
}
