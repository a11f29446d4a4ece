(func $reduce_0 (param $args i32) (param $g0 i32) (param $g1 i32) (param $g2 i32) (local $thread i32) (local $a0 i32)(local $a1 i32)(local $v0 i32)(local $v1 i32)(local $v2 i32)(local $v5 f32)(local $v6 i32)(local $v7 i32)(local $v8 i32)(local $v9 i32)(local $v10 f32)(local $v11 i32)(local $v12 i32)(local $v13 i32)(local $v14 i32)(local $v15 i32)(local $v16 v128)(local $v29 v128)(local $v30 v128)(local $v31 f32)(local $v32 f32)(local $v33 f32)(local $v34 f32)(local $v35 f32)(local $v36 f32)(local $v37 f32)(local $v38 f32)(local $v39 f32)(local $v40 i32)(local $v41 v128)(local $v54 v128)(local $v55 v128)(local $v56 f32)(local $v57 f32)(local $v58 f32)(local $v59 f32)(local $v60 f32)(local $v61 f32)(local $v62 f32)(local $v63 f32)(local $v64 i32)(local $v65 i32)(local $v66 i32)(local $v67 i32)(local $v68 i32)(local $v69 f32)(local $v70 i32)(local $v71 v128)(local $v84 v128)(local $v85 v128)(local $v86 f32)(local $v87 f32)(local $v88 f32)(local $v89 f32)(local $v90 f32)(local $v91 f32)(local $v92 f32)(local $v93 f32)(local $v94 f32)(local $v95 i32)(local $v96 i32)(local $v97 i32)(local $v98 f32)(local $v99 i32)(local $v100 v128)(local $v113 v128)(local $v114 v128)(local $v115 f32)(local $v116 f32)(local $v117 f32)(local $v118 f32)(local $v119 f32)(local $v120 f32)(local $v121 f32)(local $v122 f32)(local $v123 f32)(local $v124 i32)(local $v125 f32)(local $v126 f32)(local $v127 i32)(local $v128 f32)(local $v129 i32)(local $x0 f32)(local $x1 i32)
local.get $args i32.load offset=0 local.set $a0
local.get $args i32.load offset=4 local.set $a1
loop
local.get $g0 local.set $v0
i32.const 0 local.set $v1
i32.const 1 local.set $v2
i32.const 0 f32.reinterpret_i32 local.set $v5
local.get $v5 local.set $x0
local.get $v1 local.set $x1
i32.const 3 local.set $v6
block loop
local.get $x1 local.set $v7
local.get $v7 local.get $v6 i32.lt_u local.set $v8
local.get $v8 i32.eqz br_if 1
local.get $x1 local.set $v9
local.get $x0 local.set $v10
i32.const 10 local.set $v11
local.get $v0 local.get $v11 i32.mul local.set $v12
i32.const 4 local.set $v13
local.get $v9 local.get $v13 i32.mul local.set $v14
local.get $v12 local.get $v14 i32.add local.set $v15
local.get $a0 local.get $v15 i32.const 4 i32.shl i32.add v128.load offset=0 local.set $v16
local.get $v16  local.set $v29
local.get $v29 local.get $v29 f32x4.mul local.set $v30
local.get $v30 f32x4.extract_lane 0 local.set $v31
local.get $v30 f32x4.extract_lane 1 local.set $v32
local.get $v30 f32x4.extract_lane 2 local.set $v33
local.get $v30 f32x4.extract_lane 3 local.set $v34
local.get $v31 local.get $v32 f32.add local.set $v35
local.get $v35 local.get $v33 f32.add local.set $v36
local.get $v36 local.get $v34 f32.add local.set $v37
local.get $v10 local.get $v37 f32.add local.set $v38
local.get $v38 local.set $x0
local.get $x0 local.set $v39
local.get $v15 local.get $v2 i32.add local.set $v40
local.get $a0 local.get $v15 i32.const 4 i32.shl i32.add v128.load offset=16 local.set $v41
local.get $v41  local.set $v54
local.get $v54 local.get $v54 f32x4.mul local.set $v55
local.get $v55 f32x4.extract_lane 0 local.set $v56
local.get $v55 f32x4.extract_lane 1 local.set $v57
local.get $v55 f32x4.extract_lane 2 local.set $v58
local.get $v55 f32x4.extract_lane 3 local.set $v59
local.get $v56 local.get $v57 f32.add local.set $v60
local.get $v60 local.get $v58 f32.add local.set $v61
local.get $v61 local.get $v59 f32.add local.set $v62
local.get $v39 local.get $v62 f32.add local.set $v63
local.get $v63 local.set $x0
i32.const 2 local.set $v64
local.get $v14 local.get $v64 i32.add local.set $v65
local.get $v65 local.get $v11 i32.lt_u local.set $v66
i32.const 9 local.set $v67
local.get $v65 local.get $v67 local.get $v65 local.get $v67 i32.lt_u select local.set $v68
local.get $x0 local.set $v69
local.get $v12 local.get $v68 i32.add local.set $v70
local.get $a0 local.get $v70 i32.const 4 i32.shl i32.add v128.load offset=0 local.set $v71
local.get $v71  local.set $v84
local.get $v84 local.get $v84 f32x4.mul local.set $v85
local.get $v85 f32x4.extract_lane 0 local.set $v86
local.get $v85 f32x4.extract_lane 1 local.set $v87
local.get $v85 f32x4.extract_lane 2 local.set $v88
local.get $v85 f32x4.extract_lane 3 local.set $v89
local.get $v86 local.get $v87 f32.add local.set $v90
local.get $v90 local.get $v88 f32.add local.set $v91
local.get $v91 local.get $v89 f32.add local.set $v92
local.get $v69 local.get $v92 f32.add local.set $v93
local.get $v93 local.get $v69 local.get $v66 select local.set $v94
local.get $v94 local.set $x0
local.get $v14 local.get $v6 i32.add local.set $v95
local.get $v95 local.get $v11 i32.lt_u local.set $v96
local.get $v95 local.get $v67 local.get $v95 local.get $v67 i32.lt_u select local.set $v97
local.get $x0 local.set $v98
local.get $v12 local.get $v97 i32.add local.set $v99
local.get $a0 local.get $v99 i32.const 4 i32.shl i32.add v128.load offset=0 local.set $v100
local.get $v100  local.set $v113
local.get $v113 local.get $v113 f32x4.mul local.set $v114
local.get $v114 f32x4.extract_lane 0 local.set $v115
local.get $v114 f32x4.extract_lane 1 local.set $v116
local.get $v114 f32x4.extract_lane 2 local.set $v117
local.get $v114 f32x4.extract_lane 3 local.set $v118
local.get $v115 local.get $v116 f32.add local.set $v119
local.get $v119 local.get $v117 f32.add local.set $v120
local.get $v120 local.get $v118 f32.add local.set $v121
local.get $v98 local.get $v121 f32.add local.set $v122
local.get $v122 local.get $v98 local.get $v96 select local.set $v123
local.get $v123 local.set $x0
local.get $v9 local.get $v2 i32.add local.set $v124
local.get $v124 local.set $x1
br 0 end end
local.get $x0 local.set $v125
local.get $v125 f32.sqrt local.set $v126
local.get $v125 local.get $v126 f32.lt local.set $v127
local.get $v125 local.get $v126 local.get $v127 select local.set $v128
local.get $v128 i32.reinterpret_f32 local.set $v129
local.get $a1 local.get $v0 i32.const 2 i32.shl i32.add local.get $v129 i32.store offset=0
local.get $thread i32.const 1 i32.add local.tee $thread i32.const 1 i32.lt_u br_if 0 end
)
(func (export "reduce_0") (param $args i32) (param $g0 i32) (param $g1 i32) (param $g2 i32) (local $x i32) (local $y i32) (local $z i32)
local.get $g0 i32.eqz local.get $g1 i32.eqz i32.or local.get $g2 i32.eqz i32.or br_if 0
loop i32.const 0 local.set $y loop i32.const 0 local.set $x loop
local.get $args local.get $x local.get $y local.get $z call $reduce_0
local.get $x i32.const 1 i32.add local.tee $x local.get $g0 i32.lt_u br_if 0 end
local.get $y i32.const 1 i32.add local.tee $y local.get $g1 i32.lt_u br_if 0 end
local.get $z i32.const 1 i32.add local.tee $z local.get $g2 i32.lt_u br_if 0 end
)
