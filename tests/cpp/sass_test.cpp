#include "../compile/sass.h"

#include <gtest/gtest.h>

namespace foveal::compile_check {
namespace {

using Spills = std::vector<std::string>;

TEST(Sass, CountsOnlyTheSpillsOfTheInnermostLoopWithProductsAndExponentials) {
  EXPECT_EQ(spills_in_main_loops(R"(
        /*0000*/      STL [R1], R0 ;
.L_x_0:
        /*0010*/      LDL R1, [R1] ;
.L_x_1:
        /*0020*/      LDL R2, [R1] ;
        /*0030*/ @!P0 BRA `(.L_x_3) ;
.L_x_2:
        /*0040*/      HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0050*/  @P1 BRA `(.L_x_2) ;
        /*0060*/      MUFU.EX2 R4, R4 ;
        /*0070*/  @P2 BRA `(.L_x_1) ;
        /*0080*/      LDL R3, [R1] ;
        /*0090*/  @P3 BRA `(.L_x_0) ;
        /*00a0*/      EXIT ;
.L_x_3:
        /*00b0*/      STL.64 [R1], R6 ;
        /*00c0*/      BRA `(.L_x_2) ;
)"),
            (Spills{"LDL R2, [R1] ;", "STL.64 [R1], R6 ;"}));
}

TEST(Sass, CountsEverySpillOfAKernelWithNoMainLoop) {
  EXPECT_EQ(spills_in_main_loops("/*0000*/ STL [R1], R0 ;\n/*0010*/ EXIT ;\n"), Spills{"STL [R1], R0 ;"});
}

}  // namespace
}  // namespace foveal::compile_check
