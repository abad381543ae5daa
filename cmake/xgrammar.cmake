# xgrammar, from the source that scripts/setup unpacks, and the C++ half of the grammar module.
# Its own CMakeLists.txt is not used: that builds Python bindings, with -O3, LTO and -Werror.
set(xgrammar_root ${PROJECT_SOURCE_DIR}/.deps/xgrammar)
if(NOT EXISTS ${xgrammar_root}/stamp)
  message(FATAL_ERROR "The build needs xgrammar's source in .deps/xgrammar. `scripts/setup build` downloads it.")
endif()
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_C_COMPILER_LAUNCHER})
endif()
enable_language(CXX)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

file(GLOB xgrammar_sources CONFIGURE_DEPENDS
  ${xgrammar_root}/cpp/*.cc ${xgrammar_root}/cpp/converter_ext/*.cc ${xgrammar_root}/cpp/support/*.cc)

# One correction. A JSON string with a minLength or maxLength would take raw control characters, which is not
# JSON, and no escapes. Counting escapes makes masks a hundred times slower, so only a string without a
# maxLength gets them, after its first minLength characters.
set(converter ${xgrammar_root}/cpp/json_schema_converter.cc)
set(wrong [[{'\r', '\r'}, {'\n', '\n'}}, true);
      int32_t body]])
set(right [[{0, 0x1f}}, true);
      if (spec.max_length == -1)
        return Sequence({ByteString("\""),
                         Repeat(rule_name + "_characters", character, spec.min_length, spec.min_length),
                         RuleRef(kBasicStringSub)});
      int32_t body]])
file(READ ${converter} text)
string(REPLACE "${wrong}" "${right}" corrected "${text}")
if(corrected STREQUAL text)
  message(FATAL_ERROR "${converter} has changed: check whether it still needs its correction")
endif()
file(WRITE ${PROJECT_BINARY_DIR}/json_schema_converter.new "${corrected}")
configure_file(${PROJECT_BINARY_DIR}/json_schema_converter.new json_schema_converter.cc COPYONLY)
list(REMOVE_ITEM xgrammar_sources ${converter})
list(APPEND xgrammar_sources ${PROJECT_BINARY_DIR}/json_schema_converter.cc)
set_source_files_properties(${PROJECT_BINARY_DIR}/json_schema_converter.cc
  PROPERTIES INCLUDE_DIRECTORIES ${xgrammar_root}/cpp)

add_library(xgrammar STATIC ${xgrammar_sources})
target_compile_features(xgrammar PUBLIC cxx_std_17)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar_root}/include ${xgrammar_root}/3rdparty/dlpack/include
  PRIVATE ${xgrammar_root}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w)

# Only the code that walks the vocabulary is worth the time that -O2 takes to build.
list(FILTER xgrammar_sources EXCLUDE REGEX "/(earley_parser|grammar_compiler|grammar_matcher)\\.cc$")
set_source_files_properties(${xgrammar_sources} PROPERTIES COMPILE_OPTIONS -O1)

target_sources(grammar PRIVATE src/grammar/allowance.cc src/grammar/grammar.cc src/grammar/matcher.cc)
target_link_options(grammar INTERFACE -Wl,--wrap=_Znwm,--wrap=_ZdlPv,--wrap=_ZdlPvm,--undefined=__wrap__Znwm)
# The build with ASan leaves xgrammar as it is, so it takes the library of an ordinary build.
set(NIBBLE_XGRAMMAR xgrammar CACHE STRING "The libxgrammar.a of another build")
target_link_libraries(grammar PRIVATE ${NIBBLE_XGRAMMAR})
target_compile_features(grammar PRIVATE cxx_std_17)
target_include_directories(grammar SYSTEM PRIVATE $<TARGET_PROPERTY:xgrammar,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(grammar PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${NIBBLE_WERROR}>:-Werror>>")
